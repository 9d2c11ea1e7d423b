"""The peak memory of QLoRA on a random Llama of 1 or 8 billion parameters.

    python benchmarks/large_model.py [--sizes 1B] [--backends torch] [--folder DIR]

The base is written in bf16, a tensor at a time, which for 8B takes 16 GB of disk and 4 GB more for the cache.
Each run is the whole command: it loads the base in 4 bits, takes a step on 512 tokens with activation
checkpointing, and saves. The first run quantizes the base too. The peak is the process's resident memory.
"""

import json
import math
import multiprocessing
import os
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from memory import estimated_mib, write_tokenizer
from report import parser_for, print_heading, print_row, print_table, train

_LLAMA_3 = {"heads": 32, "kv_heads": 8, "vocab_size": 128_256}
SIZES = {
    "1B": {**_LLAMA_3, "layers": 16, "width": 2048, "ffn_width": 8192, "tie_embeddings": True},
    "8B": {**_LLAMA_3, "layers": 32, "width": 4096, "ffn_width": 14336},
}
BACKENDS = ("torch", "mlx", "jax")
TOKENS = 512
CAP = 14 * 2**30
"""On all that a run maps for its data, whether it is resident or not."""


def write_inputs(folder: Path, sizes: dict[str, int]) -> None:
    """Write the base, with a file for each tensor, a document that fills a row, and a config."""
    import ml_dtypes
    import numpy as np
    from safetensors.numpy import save_file

    from unified_trainer.models.families import LlamaConfig

    (base := folder / "base").mkdir(parents=True)
    model, random, files = LlamaConfig(**sizes, context_length=TOKENS), np.random.RandomState(0), {}
    pool = random.normal(0, 0.02, 1_000_003).astype(ml_dtypes.bfloat16)  # Drawing all would take minutes.
    for number, one in enumerate(model.parameters()):
        shifted = np.roll(pool, random.randint(len(pool)))
        values = np.resize(shifted, one.shape) if one.role else np.ones(one.shape, pool.dtype)
        files[one.name] = f"model-{number}.safetensors"
        save_file({one.name: values}, base / files[one.name])
    (base / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (base / "config.json").write_text(json.dumps(model.to_hf()))
    words = write_tokenizer(base, model.vocab_size)
    (folder / "train.jsonl").write_text(json.dumps({"text": " ".join(random.choice(words, TOKENS))}) + "\n")
    config = {
        "model": {"pretrained": str(base), "lora": {}, "quantization": {"bits": 4}},
        "data": {"train": str(folder / "train.jsonl"), "seq_len": TOKENS},
        "training": {"max_steps": 1, "batch_size": 1, "activation_checkpointing": True},
    }
    (folder / "run.json").write_text(json.dumps(config))


def measure(size: str, folder: Path, backends: list[str]) -> None:
    if not (config := folder / "run.json").exists():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # A child inherits a peak.
            pool.submit(write_inputs, folder, SIZES[size]).result()
    for backend in backends:
        estimate = estimated_mib(config, f"backend={backend}")
        [row], peak = train(config, f"backend={backend}")
        assert math.isfinite(row["grad_norm"])
        cells = f"{peak / 1024:.2f}", f"{estimate / 1024:.2f}", f"{row['loss']:.5f}"
        print_row(size, backend, *cells)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument("--folder", type=Path, help="keeps the bases and the cache for another time")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    print_heading(*options.backends)
    print_table("Model", "Backend", "Peak GiB", "Estimate, without imports", "Loss")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.folder or Path(scratch)).resolve()
        os.environ["UNIFIED_TRAINER_CACHE"] = str(folder / "cache")
        for size in options.sizes:
            measure(size, folder / size, options.backends)


if __name__ == "__main__":
    main()

"""Measures the peak memory of `train`, beside the estimate of `--dry-run` and against the length of a row.

    python benchmarks/memory.py [--backends torch jax] [--shapes deep] [--only estimate] [KEY=VALUE ...]

The rise is the peak resident memory of the whole command, which loads, trains two steps on packed documents,
evaluates and saves, minus that of a process that only imports the backend. Nothing has been compiled before.
The models are random, and nothing is downloaded. A GPU's memory is not measured, so hide any GPU.
"""

import json
import multiprocessing
import os
import re
import tempfile
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

from report import parser_for, print_heading, print_row, print_table, run, train

BACKENDS = ("torch", "lightning", "jax", "mlx")
SHAPES = {
    "deep": {"layers": 8, "width": 256, "heads": 4, "kv_heads": 2, "vocab_size": 8192},
    "wide": {"layers": 3, "width": 640, "heads": 10, "vocab_size": 24576, "tie_embeddings": True},
}
ROWS = {512: 4, 4096: 1}
"""The rows of a step, by their length."""
LENGTHS = (1024, 2048, 4096, 8192)
RWKV7, RWKV7_LENGTHS = {"type": "rwkv7", "layers": 6, "width": 256}, (4096, 16384)
KINDS = ("Pretraining", "Full fine-tuning", "LoRA")
PAIR = {"prompt": 32, "chosen": 470, "rejected": 470}
"""The words in each column of a pair. The prompt and one reply nearly fill a row of 512 tokens."""


def write_tokenizer(base: Path, size: int) -> list[str]:
    """Write a tokenizer of whole words, and return those."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    words = ["</s>", *(f"w{number}" for number in range(1, size))]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "</s>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(base / "tokenizer.json"))
    (base / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    return words[1:]


def write_inputs(folder: Path, sizes: dict[str, int]) -> None:
    """Write a random Llama in bf16 with its tokenizer, documents of 100 to 500 tokens, and a config."""
    import ml_dtypes
    import numpy as np
    from safetensors.numpy import save_file

    from unified_trainer.models.families import LlamaConfig

    (base := folder / "base").mkdir(parents=True)
    model = LlamaConfig(**sizes, context_length=max(LENGTHS))
    weights = {one.name: one.initial_value(0).astype(ml_dtypes.bfloat16) for one in model.parameters()}
    save_file(weights, base / "model.safetensors")
    (base / "config.json").write_text(json.dumps(model.to_hf()))
    words = write_tokenizer(base, model.vocab_size)
    random = np.random.RandomState(0)
    for name, count in (("train", 200), ("validation", 4)):
        documents = (random.choice(words, length) for length in random.randint(100, 500, count))
        lines = (json.dumps({"text": " ".join(document)}) + "\n" for document in documents)
        (folder / f"{name}.jsonl").write_text("".join(lines))
    for name, columns in (("pairs", PAIR), ("prompts", {"prompt": 380})):
        records = (
            {key: " " + " ".join(random.choice(words, length)) for key, length in columns.items()}
            for _ in range(16)
        )
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    data = {name: str(folder / f"{name}.jsonl") for name in ("train", "validation")}
    config = {"data": data | {"tokenizer": str(base)}, "training": {"max_steps": 2}}
    (folder / "run.json").write_text(json.dumps(config))


def prepare(folder: Path, sizes: dict[str, int]) -> None:
    """Write the inputs from another process, since a child's peak starts at that of its parent."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(write_inputs, folder, sizes).result()


def settings_of(folder: Path, sizes: Mapping[str, object], kind: str, length: int, rows: int) -> list[str]:
    model: dict[str, object] = dict(sizes) if kind == "Pretraining" else {"pretrained": str(folder / "base")}
    if kind == "LoRA":
        model["lora"] = {}
    return [f"model={json.dumps(model)}", f"data.seq_len={length}", f"training.batch_size={rows}"]


@cache
def idle_mib(backend: str) -> float:
    return run("-c", f"import unified_trainer.cli, unified_trainer_{backend}.backend")[1]


def estimated_mib(config: Path, *settings: str) -> float:
    unused = f"output_dir={config.parent / 'unused'}"
    text, _ = run("-m", "unified_trainer", "train", config, unused, *settings, "--dry-run")
    [(number, unit)] = re.findall(
        r"^# Memory on each device, estimated: ([\d.,]+) (MiB|GiB)", text, re.MULTILINE
    )
    return float(number.replace(",", "")) * (1024 if unit == "GiB" else 1)


def measured_mib(config: Path, backend: str, *settings: str) -> float:
    with tempfile.TemporaryDirectory() as empty:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = empty
        return train(config, f"backend={backend}", *settings).peak_mib - idle_mib(backend)


def table_cell(config: Path, backend: str, *settings: str) -> str:
    estimate = estimated_mib(config, f"backend={backend}", *settings)
    rise = measured_mib(config, backend, *settings)
    return f"{estimate:,.0f} / {rise:,.0f} ({estimate / rise - 1:+.0%})"


def compare_estimates(folder: Path, shape: str, backends: list[str], overrides: list[str]) -> None:
    config = folder / "run.json"
    print_table(f"`{shape}`: estimated / measured, MiB", "Rows", *backends)
    for kind in KINDS:
        for length, rows in ROWS.items():
            settings = [*settings_of(folder, SHAPES[shape], kind, length, rows), *overrides]
            print_row(kind, f"{rows} x {length:,}", *(table_cell(config, one, *settings) for one in backends))


def compare_objectives(folder: Path, shape: str, backends: list[str], overrides: list[str]) -> None:
    """Print the estimate beside the measured rise for each objective. The base is its own teacher."""
    grpo = {"type": "grpo", "max_tokens": 128, "rewards": [{"pattern": r"^\s*w\d*[02468]\b"}]}
    objectives = {
        "DPO": ({"type": "dpo"}, "pairs"),
        "Distillation": ({"type": "distill", "teacher": str(folder / "base")}, "train"),
        "GRPO": (grpo, "prompts"),
    }
    print_table(f"`{shape}`: estimated / measured, MiB", "Tuning", *backends)
    for name, (objective, data) in objectives.items():
        own = (
            f"objective={json.dumps(objective)}",
            f"data.train={folder / data}.jsonl",
            "data.validation=null",
        )
        for kind in KINDS[1:]:
            settings = [*settings_of(folder, SHAPES[shape], kind, 512, 4), *own, *overrides]
            print_row(name, kind, *(table_cell(folder / "run.json", one, *settings) for one in backends))


def compare_rwkv7(folder: Path, backends: list[str], overrides: list[str]) -> None:
    """Print the estimate beside the measured rise for RWKV-7, with a whole row and with one in chunks."""
    print_table("RWKV-7: estimated / measured, MiB", *backends)
    for length in RWKV7_LENGTHS:
        settings = [*settings_of(folder, RWKV7, KINDS[0], length, 1), "data.tokenizer=bytes", *overrides]
        print_row(f"1 x {length:,}", *(table_cell(folder / "run.json", one, *settings) for one in backends))


def compare_lengths(folder: Path, shape: str, backends: list[str], overrides: list[str]) -> None:
    """The last column is 1 if memory is linear in a row's length, and 4 if it is quadratic."""
    columns = (f"{length:,} tokens" for length in LENGTHS)
    print_table(f"`{shape}`: rise, MiB", *columns, "Growth a token, last doubling / first")
    for backend in backends:
        settings = (settings_of(folder, SHAPES[shape], KINDS[0], length, 1) for length in LENGTHS)
        rises = [measured_mib(folder / "run.json", backend, *one, *overrides) for one in settings]
        first, last = ((rises[at + 1] - rises[at]) / LENGTHS[at] for at in (0, len(LENGTHS) - 2))
        print_row(backend, *(f"{rise:,.0f}" for rise in rises), f"{last / first:.2f}")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument(
        "--only",
        choices=("estimate", "objectives", "rwkv7", "lengths"),
        help="print one kind of table (default: estimate and lengths)",
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings for every run")
    options = parser.parse_args()
    print_heading(*options.backends)
    with tempfile.TemporaryDirectory() as scratch:
        for shape in options.shapes:
            prepare(folder := Path(scratch, shape), SHAPES[shape])
            if options.only in (None, "estimate"):
                compare_estimates(folder, shape, options.backends, options.overrides)
            if options.only == "objectives":
                compare_objectives(folder, shape, options.backends, options.overrides)
        if options.only == "rwkv7":
            compare_rwkv7(folder, options.backends, options.overrides)
        if options.only in (None, "lengths"):
            shape = options.shapes[0]
            compare_lengths(Path(scratch, shape), shape, options.backends, options.overrides)


if __name__ == "__main__":
    main()

"""A random Llama of a billion parameters in bf16, packed at 4,096 tokens, beside Transformers' Trainer.

    python benchmarks/gpu.py

It downloads nothing, and takes under ten minutes on one GPU with 80 GB. Without a GPU it runs at a
tiny size, which shows only that it works. All contenders train on the same random documents, which do not see
each other. A figure is the median of a process's windows of five steps, leaving out the first two.
"""

import json
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from report import (
    HERE,
    interleave,
    parser_for,
    print_heading,
    print_row,
    print_table,
    ratio,
    read_metrics,
    run,
)
from unified_trainer.data.packing.bins import Segment, collate_rows, pack_tightly
from unified_trainer.loggers.mfu import known_peak, training_flops
from unified_trainer.models.families import LlamaConfig

STEPS, WINDOW, BATCH = 25, 5, 8
SIZES = {
    "full": (
        4096,
        {"layers": 16, "width": 2048, "heads": 32, "kv_heads": 8, "ffn_width": 8192, "vocab_size": 128256},
    ),
    "tiny": (
        256,
        {"layers": 2, "width": 128, "heads": 2, "kv_heads": 1, "ffn_width": 512, "vocab_size": 2048},
    ),
}
"""The row length and the model. The full one has the shape of Llama 3.2 1B."""
PEERS = {"SDPA": ("sdpa", "eager"), "its fastest attention, compiled": ("fastest", "compiled")}
DEVICE = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"
OURS = """
import sys
from unified_trainer import load_config, train
from unified_trainer.plugins.backends import find_backend
train(config := load_config(*sys.argv[1:]), progress=False)
print(find_backend(config.backend).load().peak_memory() or 0)
"""


class Result(NamedTuple):
    tokens_per_second: float
    peak_bytes: int


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    vocabulary = {"</s>": 0} | {f"w{index}": index for index in range(1, vocab_size)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "</s>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_workload(folder: Path, seq_len: int, model: dict[str, Any], options: dict[str, Any]) -> None:
    """Write a tokenizer, documents with a median of a sixth of a row, our config, and the peer's rows."""
    write_tokenizer(folder / "tokenizer", model["vocab_size"])
    random = np.random.default_rng(0)
    lengths = (
        random.lognormal(np.log(seq_len / 6), 1, 6 * BATCH * STEPS).clip(8, seq_len).astype(int).tolist()
    )
    documents = [np.append(random.integers(1, model["vocab_size"], length), 0) for length in lengths]
    lines = (json.dumps({"input_ids": ids.tolist()}) + "\n" for ids in documents)
    (folder / "documents.jsonl").write_text("".join(lines))
    rows = [[Segment(documents[index]) for index in row] for row in pack_tightly(lengths, seq_len)]
    np.savez(folder / "rows.npz", **collate_rows(rows, len(rows), seq_len, isolated=True))

    data = {"train": "documents.jsonl", "tokenizer": "tokenizer", "cache_dir": "cache"}
    config = {
        "model": model,
        "data": {name: str(folder / path) for name, path in data.items()} | {"seq_len": seq_len},
        "optimizer": {"learning_rate": 1e-4},
        "training": {"max_steps": STEPS, "batch_size": BATCH, "log_interval": WINDOW, **options},
        "checkpoint": {"save_optimizer_state": False},
    }
    (folder / "config.json").write_text(json.dumps(config))


def time_ours(folder: Path, backend: str) -> Result:
    with tempfile.TemporaryDirectory() as output:
        printed, _ = run("-c", OURS, folder / "config.json", f"output_dir={output}", f"backend={backend}")
        rates = [row["tokens_per_second"] for row in read_metrics(Path(output))]
    return Result(statistics.median(rates[2:]), int(printed.split()[-1]))


def time_peer(folder: Path, *settings: object) -> Result | str:
    """Return the result, or the last line of the error: a peer's compilation may fail or take too long."""
    try:
        printed, _ = run(HERE / "peers" / "transformers_packed.py", folder, *settings)
    except SystemExit as failure:
        return str(failure).strip().rpartition("\n")[2][:100]
    report = json.loads(printed.splitlines()[-1])
    return Result(statistics.median(report["rates"][2:]), report["peak"])


def print_results(results: dict[str, list[Any]], flops: int, peak_tflops: float | None) -> None:
    failed = {name: error for name, own in results.items() for error in own if isinstance(error, str)}
    rates = {name: [r.tokens_per_second for r in own] for name, own in results.items() if name not in failed}
    peers = [own for name, own in rates.items() if name.startswith("Transformers")]
    best = max(peers, key=statistics.median, default=None)
    print_table("Trainer", "Tokens/s", "Ratio to the faster peer", "FLOP utilisation", "Peak on the GPU, GiB")
    for name, own in rates.items():
        rate, peak = statistics.median(own), max(result.peak_bytes for result in results[name])
        utilisation = f"{rate * flops / peak_tflops / 1e12:.0%}" if peak_tflops else ""
        memory = f"{peak / 2**30:.1f}" if peak else ""
        print_row(
            name, f"{rate:,.0f}", ratio(own, best) if best and own is not best else "", utilisation, memory
        )
    for name, error in failed.items():
        print(f"\n{name} failed: {error}")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--size", choices=SIZES, help="by default, full on a GPU")
    parser.add_argument("--backends", nargs="+", default=["torch"])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--rows", type=int, choices=(1, 2, 4, 8), default=4, help="in our micro-batch")
    parser.add_argument("--peer-rows", type=int, choices=(1, 2, 4, 8), default=2, help="it keeps all logits")
    options = parser.parse_args()
    gpu = run("-c", DEVICE)[0].strip()
    seq_len, sizes = SIZES[options.size or ("full" if gpu else "tiny")]
    sizes = sizes | {"tie_embeddings": True, "context_length": seq_len}
    model = LlamaConfig(**sizes)
    count = sum(np.prod(parameter.shape) for parameter in model.parameters())
    print_heading("torch", "transformers")
    print(f"{gpu or 'No GPU, so this is a CPU'}: {count:,} parameters, {BATCH} rows of {seq_len:,} tokens.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_workload(folder, seq_len, sizes, {"precision": "bf16", "micro_batch_size": options.rows})
        contenders: dict[str, Any] = {
            f"Transformers' Trainer, {name}": partial(time_peer, folder, options.peer_rows, *settings)
            for name, settings in PEERS.items()
        }
        contenders |= {backend: partial(time_ours, folder, backend) for backend in options.backends}
        results = interleave(contenders, options.rounds)
    print_results(results, sum(training_flops(model, seq_len)), known_peak(gpu, "bf16"))


if __name__ == "__main__":
    main()

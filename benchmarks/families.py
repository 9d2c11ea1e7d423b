"""Measures Gemma, Qwen3.5 and experts in fp32: beside Transformers, beside a dense model, and by length.

    python benchmarks/families.py [--only peer dense memory] [--families gemma3] [--backends jax]

The models and the tokens are random, and nothing is downloaded. Each round starts every contender once, in a
process of its own. A process's figure is the median of its steps, leaving out the first.
"""

import json
import math
import statistics
import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpu import write_tokenizer
from memory import measured_mib
from report import HERE, interleave, parser_for, print_heading, print_row, print_table, ratio, run, train
from unified_trainer.models import FAMILIES

Sizes = dict[str, Any]

_SMALL = {"layers": 12, "width": 512, "heads": 4, "kv_heads": 1, "ffn_width": 1536, "vocab_size": 24576}
_SPARSE = {"layers": 6, "width": 384, "heads": 6, "kv_heads": 2, "vocab_size": 8192}
MODELS: dict[str, Sizes] = {
    "gemma3": {**_SMALL, "sliding_window": 128},
    "gemma4": {**_SMALL, "sliding_window": 128, "global_head_size": 256, "layer_input_width": 16},
    "qwen3_5": {**_SMALL, "ffn_width": 1280},
    "qwen3_moe": {**_SPARSE, "experts": 32, "active_experts": 4, "expert_width": 192},
}
DENSE = {**_SPARSE, "type": "llama", "variant": "qwen3", "ffn_width": 4 * 192}
"""The model with experts, with one MLP of the size of those that are active."""
LONG = {"type": "qwen3_5", "layers": 2, "full_layers": [1], "width": 512, "heads": 4, "vocab_size": 1024}
LENGTHS = (1024, 2048, 4096)
BACKENDS = ("torch", "mlx", "jax")


def write_workload(folder: Path, sizes: Sizes, steps: int, rows: int, length: int) -> int:
    """Write our config, Transformers' config and documents that each fill a row. Count the parameters."""
    sizes = sizes | {"tie_embeddings": True, "context_length": length}
    model = FAMILIES[sizes["type"]](**sizes)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(model.to_hf()))
    write_tokenizer(folder / "tokenizer", model.vocab_size)
    documents = np.random.default_rng(0).integers(1, model.vocab_size, (steps * rows, length))
    (folder / "rows.jsonl").write_text(
        "".join(json.dumps({"input_ids": ids}) + "\n" for ids in documents.tolist())
    )
    paths = {"train": "rows.jsonl", "tokenizer": "tokenizer", "cache_dir": "cache"}
    config = {
        "model": sizes,
        "data": {name: str(folder / path) for name, path in paths.items()} | {"seq_len": length},
        "optimizer": {"learning_rate": 1e-5},  # So low that a router stays about as even as it starts
        "training": {"max_steps": steps, "batch_size": rows, "log_interval": 1, "precision": "fp32"},
        "checkpoint": {"save_optimizer_state": False},
    }
    (folder / "run.json").write_text(json.dumps(config))
    return sum(math.prod(parameter.shape) for parameter in model.parameters())


def time_ours(folder: Path, backend: str) -> float:
    rows, _ = train(folder / "run.json", f"backend={backend}")
    return statistics.median([row["tokens_per_second"] for row in rows if "loss" in row][1:])


def time_peer(folder: Path) -> float:
    printed, _ = run(HERE / "peers" / "transformers_family.py", folder)
    return statistics.median(json.loads(printed.splitlines()[-1])[1:])


def medians(rates: dict[str, list[float]]) -> list[str]:
    return [f"{statistics.median(own):,.0f}" for own in rates.values()]


def compare_with_transformers(scratch: Path, options: Namespace) -> None:
    print_table("`model.type`", "Parameters", "torch, tokens/s", "Transformers' Trainer", "Ratio")
    for family in options.families:
        folder, sizes = scratch / family, {"type": family, **MODELS[family]}
        count = write_workload(folder, sizes, options.steps, options.rows, options.length)
        contenders = {"ours": partial(time_ours, folder, "torch"), "peer": partial(time_peer, folder)}
        rates = interleave(contenders, options.rounds)
        print_row(family, f"{count / 1e6:.0f}M", *medians(rates), ratio(rates["ours"], rates["peer"]))


def compare_with_dense(scratch: Path, options: Namespace) -> None:
    models = {"experts": {"type": "qwen3_moe", **MODELS["qwen3_moe"]}, "dense": DENSE}
    for name, sizes in models.items():
        write_workload(scratch / name, sizes, options.steps, options.rows, options.length)
    print_table("Backend", "4 of 32 experts, tokens/s", "Dense", "A step's time over the dense model's")
    for backend in options.backends:
        contenders = {name: partial(time_ours, scratch / name, backend) for name in models}
        rates = interleave(contenders, options.rounds)
        print_row(backend, *medians(rates), ratio(rates["dense"], rates["experts"]))


def compare_lengths(scratch: Path, options: Namespace) -> None:
    """The last column is 1 if memory is linear in a row's length, and 2 if it is quadratic."""
    for length in LENGTHS:
        write_workload(scratch / str(length), LONG, 1, 1, length)
    columns = (f"{length:,} tokens" for length in LENGTHS)
    print_table("Qwen3.5: rise, MiB", *columns, "Growth a token, second doubling / first")
    for backend in options.backends:
        rises = [measured_mib(scratch / str(length) / "run.json", backend) for length in LENGTHS]
        first, second = np.diff(rises) / np.diff(LENGTHS)
        print_row(backend, *(f"{rise:,.0f}" for rise in rises), f"{second / first:.2f}")


def main() -> None:
    parts = {"peer": compare_with_transformers, "dense": compare_with_dense, "memory": compare_lengths}
    parser = parser_for(__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--families", nargs="+", choices=MODELS, default=list(MODELS), help="for `peer`")
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS, help="for the others")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4, choices=range(2, 101), metavar="2..100")
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--length", type=int, default=512)
    options = parser.parse_args()
    print_heading("torch", "transformers", "jax", "mlx")
    with tempfile.TemporaryDirectory() as scratch:
        for part in options.only:
            parts[part](Path(scratch), options)


if __name__ == "__main__":
    main()

"""Tokens per second of `unified-trainer train examples/llama.yaml`, beside a peer for each backend.

    python benchmarks/throughput.py tinyshakespeare.txt

Each round starts every contender once, in a process of its own, and every other round reverses their order.
A process's figure is the median of its ten-step windows, leaving out the first, which holds compilation.
A ratio is taken within a round; the table gives the median over the rounds, and the range.
"""

import argparse
import os
import statistics
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

from report import (
    HERE,
    describe_machine,
    has_bf16,
    interleave,
    parser_for,
    print_heading,
    print_row,
    print_table,
    ratio,
    run,
    train,
)

WINDOW_TOKENS = 10 * 16 * 128
PEERS = {
    "transformers_trainer": "Transformers' Trainer, a peer",
    "kernels_alone": "Only the products and attention",
    "keras_fit": "Keras' `fit` on JAX, a peer",
    "bare_jax": "A bare JAX loop",
    "bare_mlx": "A bare MLX loop, a peer",
}
GROUPS = {
    "torch-fp32": ("transformers_trainer", "fp32", ("torch", "lightning", "jax", "kernels_alone")),
    "torch-avx2": ("transformers_trainer", "fp32", ("torch", "kernels_alone")),
    "torch-bf16": ("transformers_trainer", "bf16", ("torch", "lightning")),
    "jax": ("keras_fit", "fp32", ("jax", "bare_jax")),
    "mlx": ("bare_mlx", "fp32", ("mlx",)),
}
AVX2_ALONE = {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
"""Hides AVX-512 from torch, from its libraries, and so from our kernels."""


@dataclass(frozen=True)
class Timing:
    tokens_per_second: float
    compile_seconds: float
    """How much longer the first window took than a steady one."""

    @classmethod
    def of(cls, rates: list[float]) -> "Timing":
        steady = statistics.median(rates[1:])
        return cls(steady, max(0, WINDOW_TOKENS / rates[0] - WINDOW_TOKENS / steady))


def time_ours(backend: str, precision: str, options: argparse.Namespace) -> Timing:
    settings = [f"backend={backend}", f"training.precision={precision}", f"data.train={options.text}"]
    rows, _ = train(
        HERE.parent / "examples" / "llama.yaml", *settings, *options.set, f"--stop-at={options.steps}"
    )
    return Timing.of([row["tokens_per_second"] for row in rows if "loss" in row])


def time_peer(peer: str, precision: str, options: argparse.Namespace) -> Timing:
    output, _ = run(HERE / "peers" / f"{peer}.py", options.text, options.steps, precision)
    return Timing.of([float(line.split()[2]) for line in output.splitlines() if line.startswith("window ")])


def compare(group: str, options: argparse.Namespace) -> None:
    (peer, precision, backends), hides_avx512 = GROUPS[group], group == "torch-avx2"
    contenders = {
        name: partial(time_peer if name in PEERS else time_ours, name, precision, options)
        for name in (peer, *backends)
    }
    with patch.dict(os.environ, AVX2_ALONE if hides_avx512 else {}):
        timings = interleave(contenders, options.rounds)
    rates = {name: [timing.tokens_per_second for timing in own] for name, own in timings.items()}
    limit = rates.get("kernels_alone")
    for name, own in rates.items():
        start = statistics.median(timing.compile_seconds for timing in timings[name])
        print_row(
            PEERS.get(name, name),
            f"{precision}, AVX2" if hides_avx512 else precision,
            f"{statistics.median(own):,.0f}",
            ratio(own, rates[peer]) * (name != peer),
            ratio(own, limit) if limit and name not in PEERS else "",
            f"{start:.0f}",
        )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("text", type=Path, help="a text file of about a megabyte")
    parser.add_argument("--only", nargs="+", choices=GROUPS, help="by default, all that the CPU suits")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=40, choices=range(20, 301, 10), metavar="20..300")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for our side")
    options = parser.parse_args()
    print_heading("torch", "lightning", "transformers", "jax", "keras", "mlx")
    print_table(
        "Trainer", "Precision", "Tokens/s", "Ratio to the peer above", "Share of the limit", "Compilation, s"
    )
    unsuited = {"torch-bf16": not has_bf16(), "torch-avx2": "avx512f" not in describe_machine()}
    for group in options.only or [group for group in GROUPS if not unsuited.get(group)]:
        compare(group, options)


if __name__ == "__main__":
    main()

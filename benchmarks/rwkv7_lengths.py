"""RWKV-7's memory and speed by the length of a row, through `unified-trainer train`, on each backend.

    python benchmarks/rwkv7_lengths.py tinyshakespeare.txt

A step has one row, under the default `training.chunk_length`. So the shortest row is computed whole, and the
others in chunks. Each run is a process of its own. Its speed is the median of its steps without the first,
which compiles, and its memory is the process's peak. Ratios are to the shortest row, within each round.
"""

import json
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

from report import interleave, parser_for, print_heading, print_row, print_table, ratio, train

BACKENDS = ("torch", "lightning", "jax", "mlx")
MIN_STEPS = 2


class Measure(NamedTuple):
    rate: float
    peak_mib: float


def measure(text: Path, backend: str, length: int, tokens: int, overrides: list[str]) -> Measure:
    steps = max(MIN_STEPS, 1 + tokens // length)
    config = {
        "backend": backend,
        "model": {"type": "rwkv7", "layers": 6, "width": 256},
        "data": {"train": str(text), "seq_len": length},
        "training": {"batch_size": 1, "max_steps": steps, "log_interval": 1},
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "run.json").write_text(json.dumps(config))
        rows, peak = train(Path(folder, "run.json"), *overrides)
    return Measure(statistics.median(row["tokens_per_second"] for row in rows[1:]), peak)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("text", type=Path, help="a text file with 10 bytes for each token of the longest row")
    parser.add_argument("overrides", nargs="*", help="settings for every run, such as model.layers=2")
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=["torch", "jax", "mlx"])
    parser.add_argument("--lengths", nargs="+", type=int, default=[4096, 65536])
    parser.add_argument("--tokens", type=int, default=16384, help="the tokens to time, or else one step")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print_heading(*options.backends)
    print_table("Backend", "Tokens in a row", "Tokens/s", "Ratio", "Peak MiB", "Ratio")
    for backend in options.backends:
        runs = {
            f"{length:,}": partial(measure, options.text, backend, length, options.tokens, options.overrides)
            for length in sorted(options.lengths)
        }
        results = {
            name: list(zip(*own, strict=True)) for name, own in interleave(runs, options.rounds).items()
        }
        base_rates, base_peaks = next(iter(results.values()))
        for name, (rates, peaks) in results.items():
            speed = f"{statistics.median(rates):,.0f}", ratio(rates, base_rates)
            print_row(backend, name, *speed, f"{statistics.median(peaks):,.0f}", ratio(peaks, base_peaks))


if __name__ == "__main__":
    main()

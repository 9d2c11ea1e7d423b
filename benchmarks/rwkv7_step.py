"""A whole training step of RWKV-7, 6 x 256, through `unified-trainer train` on each backend, beside peers.

    python benchmarks/rwkv7_step.py tinyshakespeare.txt

Each contender runs in a process of its own. Its figure is the median of its steps, without the first two, and
its memory is the process's peak. The peers need `pip install einops fla-core rwkv7-hf`.
"""

import json
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

from report import (
    HERE,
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

PEERS = {
    "loop": "Plain torch with a per-token loop",
    "fla": "Plain torch with fla-core's chunked operator",
    "hf": "rwkv7-hf, batch 4",
}
PACKAGES = {"fla": "fla-core", "hf": "rwkv7-hf"}
STEPS = 30
LIMIT, TORCH = "The fp32 matrix products alone", "torch, fp32"


class Measure(NamedTuple):
    rate: float
    peak_mib: float


def peer(name: str, text: Path, steps: int) -> Measure:
    output, peak = run(HERE / "peers" / "rwkv7_peers.py", name, text, steps)
    return Measure(statistics.median(map(float, output.split()[2:])), peak)


def ours(text: Path, steps: int, *overrides: str) -> Measure:
    with tempfile.TemporaryDirectory() as folder:
        model = {"type": "rwkv7", "layers": 6, "width": 256}
        training = {"batch_size": 8, "max_steps": steps, "log_interval": 1}
        config = {"backend": "torch", "model": model, "data": {"train": str(text)}, "training": training}
        Path(folder, "run.json").write_text(json.dumps(config))
        rows, peak = train(Path(folder, "run.json"), *overrides)
        return Measure(statistics.median(row["tokens_per_second"] for row in rows[2:]), peak)


def compare(text: Path, names: list[str], backends: list[str], rounds: int) -> None:
    contenders = {PEERS[name]: partial(peer, name, text, 4 if name == "hf" else 7) for name in names}
    contenders[LIMIT] = partial(peer, "products", text, STEPS)
    for backend in ("torch", *backends):
        contenders[f"{backend}, fp32"] = partial(ours, text, STEPS, f"backend={backend}")
    if has_bf16():
        contenders["torch, bf16"] = partial(ours, text, STEPS, "training.precision=bf16")
    results = interleave(contenders, rounds)
    rates = {name: [measure.rate for measure in own] for name, own in results.items()}
    fastest = max((PEERS[name] for name in names), key=lambda name: statistics.median(rates[name]))
    columns = "Ratio to the fastest peer", "Share of the limit", "Ratio to torch"
    print_table("Batch 8 x 128", "Tokens/s", *columns, "Peak MiB")
    for name, own in rates.items():
        peak = statistics.median(measure.peak_mib for measure in results[name])
        ratios = (ratio(own, rates[other]) * (other != name) for other in (fastest, LIMIT, TORCH))
        print_row(name, f"{statistics.median(own):,.0f}", *ratios, f"{peak:,.0f}")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("text", type=Path, help="a text file of 100 kB or more")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--backends",
        nargs="*",
        choices=("lightning", "jax", "mlx"),
        default=["jax", "mlx"],
        help="beside torch",
    )
    options = parser.parse_args()
    print_heading("torch", *options.backends, *(PACKAGES[name] for name in options.peers if name in PACKAGES))
    compare(options.text, options.peers, options.backends, options.rounds)


if __name__ == "__main__":
    main()

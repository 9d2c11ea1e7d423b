"""A whole training step of RWKV-7, 6 x 256, through `unified-trainer train`: beside peers, and by length.

    python benchmarks/rwkv7_step.py tinyshakespeare.txt

Each contender runs in a process of its own. Its figure is the median of its steps, without the first two, and
its memory is the process's peak. The peers need `pip install einops fla-core rwkv7-hf`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

from report import HERE, has_bf16, interleave, print_heading, print_row, print_table, ratio

PEERS = {
    "loop": "Plain torch with a per-token loop",
    "fla": "Plain torch with fla-core's chunked operator",
    "hf": "rwkv7-hf, batch 4",
}
LENGTHS = (512, 1024, 2048, 4096, 8192)


class Measure(NamedTuple):
    rate: float
    megabytes: float


def run(*command: object) -> tuple[str, float]:
    """The output, and the peak memory in MB."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen([sys.executable, *map(str, command)], stdout=output, stderr=errors)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        output.seek(0), errors.seek(0)
        if process.returncode:
            sys.exit(errors.read())
        return output.read(), usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def peer(name: str, text: Path, steps: int) -> Measure:
    output, megabytes = run(HERE / "peers" / "rwkv7_peers.py", name, text, steps)
    return Measure(statistics.median(map(float, output.split()[2:])), megabytes)


def ours(text: Path, steps: int, *overrides: str) -> Measure:
    with tempfile.TemporaryDirectory() as folder:
        model = {"type": "rwkv7", "layers": 6, "width": 256}
        training = {"batch_size": 8, "max_steps": steps, "log_interval": 1}
        config = {"backend": "torch", "model": model, "data": {"train": str(text)}, "training": training}
        Path(folder, "run.json").write_text(json.dumps(config | {"output_dir": f"{folder}/run"}))
        _, megabytes = run("-m", "unified_trainer", "train", Path(folder, "run.json"), *overrides)
        rows = Path(folder, "run", "metrics.jsonl").read_text().splitlines()[2:]
        return Measure(statistics.median(json.loads(row)["tokens_per_second"] for row in rows), megabytes)


def beside_peers(text: Path, names: list[str], rounds: int) -> None:
    contenders = {PEERS[name]: partial(peer, name, text, 4 if name == "hf" else 7) for name in names}
    for precision in ("fp32", "bf16") if has_bf16() else ("fp32",):
        contenders[f"Ours, {precision}"] = partial(ours, text, 20, f"training.precision={precision}")
    contenders["The fp32 matrix products alone"] = partial(peer, "products", text, 20)
    results = interleave(contenders, rounds)
    rates = {name: [measure.rate for measure in own] for name, own in results.items()}
    fastest = max((PEERS[name] for name in names), key=lambda name: statistics.median(rates[name]))
    print_table("Batch 8 x 128", "Tokens/s", "Ratio to the fastest peer", "Share of the limit", "Peak MB")
    for name, own in rates.items():
        megabytes = statistics.median(measure.megabytes for measure in results[name])
        ratios = (ratio(own, rates[other]) for other in (fastest, "The fp32 matrix products alone"))
        print_row(name, f"{statistics.median(own):,.0f}", *ratios, f"{megabytes:,.0f}")


def by_length(text: Path) -> None:
    print_table("Length, batch 1", "Seconds a step", "Microseconds a token", "Peak MB", "kB a further token")
    before = None
    for length in LENGTHS:
        rate, megabytes = ours(text, 5, "training.batch_size=1", f"data.seq_len={length}")
        added = f"{(megabytes - before) * 1000 / (length / 2):.0f}" if before else ""
        print_row(f"{length:,}", f"{length / rate:.2f}", f"{1e6 / rate:.0f}", f"{megabytes:,.0f}", added)
        before = megabytes


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a text file of 100 kB or more")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=("peers", "lengths"))
    options = parser.parse_args()
    print_heading("torch")
    if options.only != "lengths":
        beside_peers(options.text, options.peers, options.rounds)
    if options.only != "peers":
        by_length(options.text)


if __name__ == "__main__":
    main()

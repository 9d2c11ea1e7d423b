"""Tokens per second of `unified-trainer train examples/llama.yaml`, beside a peer for each backend.

    python benchmarks/throughput.py tinyshakespeare.txt

Each round starts every contender once, in a process of its own, and every other round reverses their order.
A process's figure is the median of its ten-step windows, leaving out the first, which holds compilation.
A ratio is taken within a round; the table gives the median over the rounds, and the range.
"""

import argparse
import json
import platform
import re
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from datetime import date
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).resolve().parent
WINDOW_TOKENS = 10 * 16 * 128
GROUPS = {
    "torch-fp32": ("transformers_trainer", "fp32", ("torch", "lightning", "kernels_alone")),
    "torch-bf16": ("transformers_trainer", "bf16", ("torch", "lightning")),
    "jax": ("bare_jax", "fp32", ("jax",)),
    "mlx": ("bare_mlx", "fp32", ("mlx",)),
}


@dataclass(frozen=True)
class Timing:
    tokens_per_second: float
    compile_seconds: float
    """How much longer the first window took than a steady one."""

    @classmethod
    def of(cls, rates: list[float]) -> "Timing":
        steady = statistics.median(rates[1:])
        return cls(steady, max(0, WINDOW_TOKENS / rates[0] - WINDOW_TOKENS / steady))


def run(*command: object) -> str:
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, timeout=1800)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def time_ours(backend: str, precision: str, options: argparse.Namespace) -> Timing:
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"backend={backend}", f"training.precision={precision}", f"data.train={options.text}"]
        settings += [f"output_dir={folder}", *options.set, f"--stop-at={options.steps}"]
        run("-m", "unified_trainer", "train", HERE.parent / "examples" / "llama.yaml", *settings)
        rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        return Timing.of([row["tokens_per_second"] for row in rows if "loss" in row])


def time_peer(peer: str, precision: str, options: argparse.Namespace) -> Timing:
    output = run(HERE / "peers" / f"{peer}.py", options.text, options.steps, precision)
    return Timing.of([float(line.split()[2]) for line in output.splitlines() if line.startswith("window ")])


def compare(peer: str, precision: str, backends: tuple[str, ...], options: argparse.Namespace) -> None:
    names = [peer, *backends]
    timings: dict[str, list[Timing]] = {name: [] for name in names}
    for index in range(options.rounds):
        for name in names[:: -1 if index % 2 else 1]:
            measure = time_peer if (HERE / "peers" / f"{name}.py").exists() else time_ours
            timings[name].append(measure(name, precision, options))
    for name, own in timings.items():
        ratios = [a.tokens_per_second / b.tokens_per_second for a, b in zip(own, timings[peer], strict=True)]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})" * (name != peer)
        rate = statistics.median(timing.tokens_per_second for timing in own)
        start = statistics.median(timing.compile_seconds for timing in own)
        print(f"| {name} | {precision} | {rate:,.0f} | {ratio} | {start:.0f} |", flush=True)


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists():
        return platform.platform()
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", cpuinfo.read_text(), re.MULTILINE))
    units = [flag for flag in ("avx2", "avx512f", "avx512_bf16") if flag in facts.get("flags", "").split()]
    model = f"{facts.get('model name')} (family {facts.get('cpu family')}, model {facts.get('model')})"
    return f"{model}, {int(facts['processor']) + 1} cores, {', '.join(units)}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a text file of about a megabyte")
    parser.add_argument("--only", nargs="+", choices=GROUPS, help="by default, all that the CPU suits")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=40, choices=range(20, 301, 10), metavar="20..300")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for our side")
    options = parser.parse_args()
    commit = subprocess.run(
        ["git", "describe", "--always", "--dirty"], cwd=HERE, capture_output=True, text=True
    )
    print(f"{date.today()}, commit {commit.stdout.strip()}, {describe_machine()}")
    print(
        ", ".join(f"{name} {version(name)}" for name in ("torch", "lightning", "transformers", "jax", "mlx"))
    )
    print("\n| Trainer | Precision | Tokens/s | Ratio to the peer | Compilation, s |\n|---|---|---|---|---|")
    # Without bf16 arithmetic, a step in bf16 takes ten times as long or more, whoever runs it.
    suited = [group for group in GROUPS if "bf16" not in group or "bf16" in describe_machine()]
    for group in options.only or suited:
        compare(*GROUPS[group], options)


if __name__ == "__main__":
    main()

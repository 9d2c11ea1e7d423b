"""What all benchmarks share: the heading of a report, rounds in alternating order, and ratios."""

import platform
import re
import statistics
import subprocess
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

HERE = Path(__file__).resolve().parent
T = TypeVar("T")


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists():
        return platform.platform()
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", cpuinfo.read_text(), re.MULTILINE))
    units = [flag for flag in ("avx2", "avx512f", "avx512_bf16") if flag in facts.get("flags", "").split()]
    model = f"{facts.get('model name')} (family {facts.get('cpu family')}, model {facts.get('model')})"
    return f"{model}, {int(facts['processor']) + 1} cores, {', '.join(units)}"


def has_bf16() -> bool:
    """Without it, a step in bf16 takes ten times as long or more, whoever runs it."""
    return "bf16" in describe_machine()


def print_heading(*packages: str) -> None:
    commit = subprocess.run(
        ["git", "describe", "--always", "--dirty"], cwd=HERE, capture_output=True, text=True
    )
    print(f"{date.today()}, commit {commit.stdout.strip()}, {describe_machine()}")
    print(", ".join(f"{name} {version(name)}" for name in packages))


def print_table(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def interleave(contenders: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Each round runs every contender once, and every other round reverses their order."""
    results: dict[str, list[T]] = {name: [] for name in contenders}
    for index in range(rounds):
        for name in list(contenders)[:: -1 if index % 2 else 1]:
            results[name].append(contenders[name]())
    return results


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """Taken within each round: the median, and the range."""
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"

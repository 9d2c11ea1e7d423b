"""What all benchmarks share: a report in Markdown, measured processes, alternating rounds, and ratios."""

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

HERE = Path(__file__).resolve().parent
T = TypeVar("T")


class Trained(NamedTuple):
    rows: list[dict[str, Any]]
    peak_mib: float


def parser_for(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists():
        return platform.platform()
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", cpuinfo.read_text(), re.MULTILINE))
    units = [flag for flag in ("avx2", "avx512f", "avx512_bf16") if flag in facts.get("flags", "").split()]
    model = f"{facts.get('model name')} (family {facts.get('cpu family')}, model {facts.get('model')})"
    if core := os.environ.get("OPENBLAS_CORETYPE"):
        units.append(f"OpenBLAS set to {core}")
    return f"{model}, {int(facts['processor']) + 1} cores, {', '.join(units)}"


def has_bf16() -> bool:
    """Without it, a step in bf16 takes ten times as long or more, whoever runs it."""
    return "bf16" in describe_machine()


def describe_commit() -> str:
    """Changes to the docs do not count, since measuring makes them."""
    commit, changes = (
        subprocess.run(["git", *command], cwd=HERE.parent, capture_output=True, text=True).stdout.strip()
        for command in (
            ("rev-parse", "--short", "HEAD"),
            ("diff", "--stat", "HEAD", "--", ":!*.md", ":!docs"),
        )
    )
    return (commit or "unknown") + " with changes" * bool(changes)


def print_heading(*packages: str) -> None:
    print(f"{date.today()}, commit {describe_commit()}, {describe_machine()}.")
    print(", ".join(f"{name} {version(name)}" for name in packages) + ".")


def print_table(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def run(*command: object) -> tuple[str, float]:
    """What Python prints with these arguments, and its peak of resident memory in MiB."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen([sys.executable, *map(str, command)], stdout=output, stderr=errors)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        output.seek(0), errors.seek(0)
        if process.returncode:
            sys.exit(errors.read())
        return output.read(), usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def train(config: Path, *settings: str) -> Trained:
    """The `train` command, in a folder that is then removed."""
    with tempfile.TemporaryDirectory() as folder:
        _, peak = run("-m", "unified_trainer", "train", config, f"output_dir={folder}", *settings)
        return Trained(read_metrics(Path(folder)), peak)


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

"""Reruns the benchmarks, and writes their figures into docs/performance.md.

    python benchmarks/all.py DATA [--only SECTION ...]

The page itself says what to run. Each block of commands that is followed by `<!-- measured -->` runs in a
scratch folder that has the files of DATA, and its output replaces what stands up to `<!-- end -->`. If a
block fails, its figures stay, the others still run, and the exit code is 1. The sections whose heading
has "GPU" run only on a machine with an NVIDIA GPU, and the others only on one without.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from report import HERE, parser_for
from unified_trainer.utils.hardware import has_usable_cuda

BLOCK = re.compile(r"^```sh\n([^`]*)```\n\n<!-- measured -->\n(.*?)<!-- end -->$", re.MULTILINE | re.DOTALL)
DATA_FILES = ("tinyshakespeare.txt", "wikitext2_valid.txt", "gsm8k_first600.jsonl", "penguins.csv")


class Benchmark(NamedTuple):
    section: str
    commands: str


def benchmarks_of(page: str) -> list[Benchmark]:
    return [
        Benchmark(re.findall(r"^#+ (.*)", page[: block.start()], re.MULTILINE)[-1], block[1])
        for block in BLOCK.finditer(page)
    ]


def measure(commands: str, data: Path) -> str | None:
    """What they print, or None if one fails."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with tempfile.TemporaryDirectory() as folder:
        ours = (HERE.parent / name for name in ("benchmarks", "examples", "docs"))
        for source in (*ours, *(data.resolve() / name for name in DATA_FILES)):
            Path(folder, source.name).symlink_to(source)
        done = subprocess.run(
            ["bash", "-euc", commands],
            cwd=folder,
            env=os.environ | {"PATH": path},
            stdout=subprocess.PIPE,
            encoding="utf-8",
        )
    return None if done.returncode else done.stdout


def write_figures(page: Path, commands: str, figures: str) -> None:
    """The page is read anew, since hours may have passed."""

    def filled(block: re.Match[str]) -> str:
        start = block.string[block.start() : block.start(2)]
        return f"{start}{figures.strip()}\n\n<!-- end -->" if block[1] == commands else block[0]

    page.write_text(BLOCK.sub(filled, page.read_text(encoding="utf-8")), encoding="utf-8")


def chosen(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[Benchmark]:
    found = benchmarks_of(options.page.read_text(encoding="utf-8"))
    sections = list(dict.fromkeys(one.section for one in found))
    if unknown := [name for name in options.only if name not in sections]:
        parser.error(f"The page has no benchmark under {unknown[0]!r}. It has: {', '.join(sections)}.")
    has_gpu = has_usable_cuda()
    for_here = [name for name in sections if ("GPU" in name) == has_gpu]
    if elsewhere := [name for name in options.only if name not in for_here]:
        parser.error(f"{elsewhere[0]!r} is measured on a machine {'without' if has_gpu else 'with'} a GPU.")
    found = [one for one in found if one.section in (options.only or for_here)]
    needed = [name for name in DATA_FILES if any(name in one.commands for one in found)]
    if missing := [name for name in needed if not (options.data / name).is_file()]:
        parser.error(f"Put {', '.join(missing)} into {options.data}. The page says what they are.")
    return found


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("data", type=Path, help=f"a folder with {', '.join(DATA_FILES)}")
    parser.add_argument("--only", nargs="+", default=[], metavar="SECTION", help="headings of the page")
    parser.add_argument("--page", type=Path, default=HERE.parent / "docs" / "performance.md")
    options = parser.parse_args()
    failed = []
    for section, commands in chosen(parser, options):
        print(f"{section}:\n{commands}", flush=True)
        if (figures := measure(commands, options.data)) is None:
            failed.append(section)
        else:
            print(figures, flush=True)
            write_figures(options.page, commands, figures)
    sys.exit(f"These failed, and keep their figures: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()

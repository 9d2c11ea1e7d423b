"""Trained tokens per second and peak memory of `examples/finetune.yaml`, beside TRL and mlx-lm.

    python benchmarks/finetune.py gsm8k.jsonl

Every contender makes two passes over the same first examples, in a process of its own, in fp32, with the same
adapter and our allocator settings. The second pass is timed, so nobody pays for compilation. Only the tokens
of replies count. A peer runs in each of its setups, and a ratio is to its fastest.
"""

import json
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

from report import (
    HERE,
    interleave,
    parser_for,
    print_heading,
    print_row,
    print_table,
    ratio,
    run,
    train,
)

CONFIG = HERE.parent / "examples" / "finetune.yaml"
PEERS = {
    "torch": ("trl_sft", ("one-at-a-time", "padded", "packed")),
    "mlx": ("mlx_lm_lora", ("one-at-a-time", "padded")),
    "jax": ("", ()),
}
LIBRARIES = {"trl_sft": "TRL", "mlx_lm_lora": "mlx-lm"}


class Measure(NamedTuple):
    tokens_per_second: float
    peak_mib: float


def ours(backend: str, data: Path, overrides: list[str]) -> Measure:
    rows, peak = train(CONFIG, *_settings(data), f"backend={backend}", "training.epochs=2", *overrides)
    return Measure(rows[-1]["tokens_per_second"], peak)


def peer(name: str, setup: str, data: Path, targets: int, *base: Path) -> Measure:
    output, peak = run(HERE / "peers" / f"{name}.py", data, setup, *base)
    [seconds] = [float(line.split()[-1]) for line in output.splitlines() if "second pass" in line]
    return Measure(targets / seconds, peak)


def _settings(data: Path) -> list[str]:
    return [f"data.train={data}", "data.validation_fraction=null"]


def facts_of(data: Path, overrides: list[str]) -> dict[str, int]:
    output, _ = run("-m", "unified_trainer", "data", CONFIG, *_settings(data), *overrides, "--json")
    return json.loads(output)


def timed_settings(data: Path, overrides: list[str]) -> tuple[int, list[str]]:
    """Return the targets of a pass, and the settings with which each pass is one row of the log."""
    facts = facts_of(data, overrides)
    return facts["targets"], [*overrides, f"training.log_interval={facts['steps_in_an_epoch']}"]


def first_examples(source: Path, count: int, folder: Path) -> Path:
    lines = source.read_text().splitlines(keepends=True)[:count]
    (data := folder / "examples.jsonl").write_text("".join(lines))
    return data


def compare(
    backend: str, data: Path, chosen: list[str] | None, rounds: int, overrides: list[str], *base: Path
) -> None:
    """Print a row for us, and one for each chosen setup of the peer, which may be given another base."""
    (targets, settings), (name, setups) = timed_settings(data, overrides), PEERS[backend]
    contenders = {backend: partial(ours, backend, data, settings)}
    for setup in (one for one in setups if one in (chosen or setups)):
        contenders[f"{LIBRARIES[name]}, {setup}"] = partial(peer, name, setup, data, targets, *base)
    results = interleave(contenders, rounds)
    rates, peaks = ({key: [one[at] for one in own] for key, own in results.items()} for at in (0, 1))
    fastest = max(list(rates)[1:], key=lambda key: statistics.median(rates[key]), default=None)
    for key in results:
        ratios = [
            ratio(one[key], one[fastest]) if fastest and key == backend else "" for one in (rates, peaks)
        ]
        print_row(
            key,
            f"{statistics.median(rates[key]):.0f}",
            ratios[0],
            f"{statistics.median(peaks[key]):,.0f}",
            ratios[1],
        )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("data", type=Path, help="JSON lines with `question` and `answer`, such as GSM8K's")
    parser.add_argument("--only", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--setups", nargs="*", help="of the peers; by default, all")
    parser.add_argument("--examples", type=int, default=24, help="a multiple of 4")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for our side")
    options = parser.parse_args()
    print_heading("torch", "transformers", "trl", "peft", "mlx", "mlx-lm", "jax")
    print_table("Trainer", "Tokens/s", "Ratio to the peer", "Peak MiB", "Ratio to the peer")
    with tempfile.TemporaryDirectory() as folder:
        data = first_examples(options.data, options.examples, Path(folder))
        for backend in options.only:
            compare(backend, data, options.setups, options.rounds, options.set)


if __name__ == "__main__":
    main()

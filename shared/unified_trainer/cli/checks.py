"""The commands that check the backends and the data before a run: `parity` and `data`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from unified_trainer.cli.options import Config, Overrides, TrustObjective
from unified_trainer.config.files import read_config
from unified_trainer.jobs.data.describe import Runs, describe_data
from unified_trainer.jobs.parity import compare_backends
from unified_trainer.jobs.resolve.config import load_config
from unified_trainer.jobs.train.trust import check_trusted
from unified_trainer.utils.errors import in_words, quoted
from unified_trainer.utils.terminal import escape_unprintable, show


def parity_command(
    config: Config,
    overrides: Overrides = None,
    backends: Annotated[
        str | None, Option(metavar="A,B", help="Each is compared with the first. By default, all installed.")
    ] = None,
    steps: Annotated[int, Option(min=1, help="How many steps' losses to compare.")] = 10,
    trust_code: TrustObjective = False,
) -> None:
    """Check that backends compute the same numbers, or name the first difference."""
    names = None if backends is None else [name.strip() for name in backends.split(",")]
    check_trusted(run := load_config(config, *overrides or ()), trust_code)
    failures = []
    for comparison in compare_backends(run, names, steps):
        pair, found = " and ".join(comparison.backends), comparison.difference
        status = "DIFFERENT" if found.too_large else "same"
        show(f"{pair:<20} {comparison.phase:<10} {status:<10} {found.size:.1e} (limit {found.tolerance:.0e})")
        if found.too_large:
            failures.append(f"{pair} first differ in {found.where} ({comparison.phase}).")
    show("\n".join(failures) or "The backends agree.")
    if failures:
        raise Exit(1)


def data_command(
    config: Config,
    overrides: Overrides = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    out: Annotated[
        Path | None,
        Option("-o", "--output", metavar="DIR", help="Also write a store that data.train accepts."),
    ] = None,
    samples: Annotated[int, Option(min=0, help="How many of the first rows to show.")] = 2,
) -> None:
    """Prepare a config's data, and show what will be trained on."""
    given = list(overrides or ())
    if config.is_file() and not read_config(config).get("output_dir"):
        given.insert(0, "output_dir=runs/not-started")  # Nothing is written there. An override still wins.
    found = describe_data(load_config(config, *given), out, samples=samples)
    if as_json:
        rows = [list(map(_as_json, row)) for row in found.samples]
        pairs = [{name: _as_json(runs) for name, runs in pair._asdict().items()} for pair in found.pairs]
        show(json.dumps(found.facts | {"samples": rows or pairs}))
        return
    for role, facts in (("Training", found.facts), ("Validation", found.facts["validation"] or {})):
        for source in facts.get("sources", ()):
            _print_source(role, source)
    show(f"{found.summary}.")
    for number, row in enumerate(found.samples, 1):
        lines = "\n".join(f"  {_marked(runs)}" for runs in row)
        show(f"\nRow {number}, with what is trained on between [[ and ]]:\n{lines}")
    for number, pair in enumerate(found.pairs, 1):
        lines = "\n".join(f"  {name:<10} {_marked(runs)}" for name, runs in pair._asdict().items())
        show(f"\nPair {number}, with what is trained on between [[ and ]]:\n{lines}")
    if out:
        also = " and `data.validation`" if (out / "validation-0").exists() else ""
        show(f"\nWrote {out}. Give it as `data.train`{also}.")


def _print_source(role: str, facts: dict[str, Any]) -> None:
    caveat = " (a stream; these figures are of its first buffer)" if facts.get("first_buffer_only") else ""
    show(f"{role}: {escape_unprintable(facts['name'])}{caveat}")
    layouts, unused = facts.get("layouts", {}), facts.get("unused_columns")
    lines = {
        "layout": next(iter(layouts)) if len(layouts) == 1 else in_words(layouts),
        "not used": escape_unprintable(quoted(unused, 50)) if unused else "",
        "notes": in_words(facts["notes"]),
    }
    counts = ["pairs"] if "pairs" in facts else ["prompts", "documents"]
    counts += ["tokens", "targets", *([] if "pairs" in facts else ["rows"]), "dropped"]
    lines |= {name: f"{facts[name]:,}" for name in counts if name in facts}
    if facts["dropped"]:
        lines["dropped"] += f" ({in_words(facts['dropped_by_reason'])})"
    lines |= {name: in_words(facts.get(name, {})) for name in ("cut", "skipped")}
    lines["padding"] = "" if facts.get("padding") is None else f"{facts['padding']:.1%}"
    for part, spread in {"lengths": facts.get("lengths", {}), **facts.get("part_lengths", {})}.items():
        lines[part] = ", ".join(f"{name} {length:,}" for name, length in spread.items())
    show("".join(f"  {name:<10} {text}\n" for name, text in lines.items() if text))


def _marked(runs: Runs) -> str:
    return escape_unprintable("".join(f"[[{text}]]" if trained else text for text, trained in runs))


def _as_json(runs: Runs) -> list[dict[str, Any]]:
    return [{"text": text, "trained": trained} for text, trained in runs]

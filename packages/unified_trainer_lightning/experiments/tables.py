"""The results as tables, for a terminal, a notebook and Markdown."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from html import escape

from rich.cells import cell_len

from unified_trainer.report.scores import difference_text, mean_text
from unified_trainer.terminal import on_one_line
from unified_trainer_lightning.experiments.folds import ALL
from unified_trainer_lightning.experiments.results import Row, summarise

Cells = list[list[str]]

_LEGEND = "Each cell is the mean over folds ± its standard error."
_GAP = "  "


def as_markdown(rows: Sequence[Row], notes: Sequence[str]) -> str:
    parts = [f"# Results\n\n{_LEGEND}\n", *(f"> {_note_in_markdown(note)}\n" for note in notes)]
    for title, (head, *body) in _tables(rows, ("test", "val")):
        lines = [
            map(_escaped, head),
            ["---", *["---:"] * (len(head) - 1)],
            *(map(_escaped, line) for line in body),
        ]
        parts.append(f"## {_escaped(title)}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines))
    return "\n".join(parts)


def as_html(rows: Sequence[Row], notes: Sequence[str]) -> str:
    """Return the test tables. The classes keep a notebook from reading dollar signs as formulas."""

    def line(tag: str, cells: Sequence[str]) -> str:
        inner = (f'<{tag} style="white-space: nowrap">{escape(cell)}</{tag}>' for cell in cells)
        return f"<tr>{''.join(inner)}</tr>"

    parts = [f"<p>{_LEGEND}</p>"]
    for title, (head, *body) in _tables(rows, ("test",)):
        lines = "".join(line("td", cells) for cells in body)
        parts.append(f"<h4>{escape(title)}</h4>")
        parts.append(f"<table><thead>{line('th', head)}</thead><tbody>{lines}</tbody></table>")
    parts += [f"<p>{escape(note)}</p>" for note in notes]
    return f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x: auto">{"".join(parts)}</div>'


def as_plain_text(rows: Sequence[Row], notes: Sequence[str], width: int) -> str:
    """Return the test tables. Columns beyond the `width` go on below, so that no line wraps."""
    parts = []
    for title, cells in _tables(rows, ("test",)):
        names, *columns = (
            _aligned(column, left=not at) for at, column in enumerate(zip(*cells, strict=True))
        )
        blocks = [[names]]
        for column in columns:
            is_full = cell_len(_GAP.join(own[0] for own in (*blocks[-1], column))) > width
            if is_full and len(blocks[-1]) > 1:
                blocks.append([names])
            blocks[-1].append(column)
        texts = ("\n".join(map(_GAP.join, zip(*block, strict=True))) for block in blocks)
        parts.append(on_one_line(title) + "\n" + "\n\n".join(texts))
    return "\n\n".join([*parts, *map(on_one_line, notes)])


def _aligned(column: Sequence[str], *, left: bool) -> list[str]:
    """Pad the cells to one width on the screen, where a Chinese character takes two places."""
    width = max(map(cell_len, column))
    spaces = [" " * (width - cell_len(cell)) for cell in column]
    return [cell + pad if left else pad + cell for cell, pad in zip(column, spaces, strict=True)]


def _tables(rows: Sequence[Row], splits: Sequence[str]) -> Iterator[tuple[str, Cells]]:
    by_set: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows:
        by_set[row["split"], row["regime"]].append(row)
    for split in splits:
        regimes = [regime for own, regime in by_set if own == split]
        if len(regimes) == 2:  # The one regime is all rows.
            regimes.remove(ALL)
        for regime in regimes:
            own = by_set[split, regime]
            fullest = min(own, key=lambda row: len(row["missing_folds"]))
            sizes = {"rows": fullest["rows"]} | {
                f"groups of {name}": one for name, one in fullest["groups"].items()
            }
            counts = ", ".join(
                f"{_span([one for one in each if one])} {name}" for name, each in sizes.items()
            )
            yield f"{split}, {regime}: {counts} in a fold", _cells(own, _mean, folds=True)
            if shared := _on_shared_folds(own):
                yield (
                    f"{split}, {regime}: only the folds that all models have",
                    _cells(shared, _mean, folds=True),
                )
            if compared := [row for row in own if "difference" in row]:
                baseline = compared[0]["difference"]["baseline"]
                yield (
                    f"{split}, {regime}: the difference from {baseline}, with its 95% interval",
                    _cells(compared, difference_text),
                )


def _on_shared_folds(rows: Sequence[Row]) -> list[Row]:
    """Return the rows without the folds that any model lacks, if the models differ in that and share some."""
    lacking = {tuple(row["missing_folds"]) for row in rows}
    missing = sorted(set().union(*lacking))
    if len(lacking) == 1 or len(missing) == len(rows[0]["values"]):
        return []
    shared = []
    for row in rows:
        values = [None if fold in missing else value for fold, value in enumerate(row["values"])]
        shared.append(row | {"values": values, "missing_folds": missing})
    for rivals in _grouped(shared, "metric").values():
        summarise(rivals)
    return shared


def _grouped(rows: Sequence[Row], name: str) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[name]].append(row)
    return groups


def _cells(rows: Sequence[Row], show: Callable[[Row, Sequence[Row]], str], *, folds: bool = False) -> Cells:
    by_metric = _grouped(rows, "metric")
    cells = [["model", *by_metric, *["folds"] * folds]]
    for model, own in _grouped(rows, "model").items():
        cells.append(
            [model, *(show(row, by_metric[row["metric"]]) for row in own), *[_folds(own[0])] * folds]
        )
    return cells


def _folds(row: Row) -> str:
    missing = row["missing_folds"]
    count = len(row["values"]) - len(missing)
    return f"{count} (without {', '.join(map(str, missing))})" if missing else str(count)


def _mean(row: Row, rivals: Sequence[Row]) -> str:
    is_partial = 0 < row["folds"] < len(row["values"]) - len(row["missing_folds"])
    return mean_text(row, rivals) + f" ({row['folds']} folds)" * is_partial


def _span(counts: Sequence[int]) -> str:
    return " to ".join(f"{one:,}" for one in sorted({min(counts), max(counts)}))


def _note_in_markdown(note: str) -> str:
    """Escape all of it, since a name in backticks may hold a backtick. The names get quotes instead."""
    return _escaped(note.replace("`", '"'))


def _escaped(text: str) -> str:
    """An underscore within a word means nothing to Markdown."""
    return re.sub(
        r"([\\`*<>|&$~!]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", on_one_line(" ".join(text.split()))
    )

"""The results as tables, for a terminal, a notebook and Markdown."""

import re
from collections.abc import Sequence
from html import escape

from rich.cells import cell_len

from unified_trainer.report.scores import LEGEND, Row, score_tables
from unified_trainer.utils.terminal import on_one_line

_GAP = "  "


def as_markdown(rows: Sequence[Row], notes: Sequence[str]) -> str:
    parts = [f"# Results\n\n{LEGEND}\n", *(f"> {_note_in_markdown(note)}\n" for note in notes)]
    for title, (head, *body) in score_tables(rows, ("test", "val")):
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

    parts = [f"<p>{LEGEND}</p>"]
    for title, (head, *body) in score_tables(rows, ("test",)):
        lines = "".join(line("td", cells) for cells in body)
        parts.append(f"<h4>{escape(title)}</h4>")
        parts.append(f"<table><thead>{line('th', head)}</thead><tbody>{lines}</tbody></table>")
    parts += [f"<p>{escape(note)}</p>" for note in notes]
    return f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x: auto">{"".join(parts)}</div>'


def as_plain_text(rows: Sequence[Row], notes: Sequence[str], width: int) -> str:
    """Return the test tables. Columns beyond the `width` go on below, so that no line wraps."""
    parts = []
    for title, cells in score_tables(rows, ("test",)):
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


def _note_in_markdown(note: str) -> str:
    """Escape all of it, since a name in backticks may hold a backtick. The names get quotes instead."""
    return _escaped(note.replace("`", '"'))


def _escaped(text: str) -> str:
    """An underscore within a word means nothing to Markdown."""
    return re.sub(
        r"([\\`*<>|&$~!]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", on_one_line(" ".join(text.split()))
    )

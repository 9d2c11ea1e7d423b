"""Lays the tables of an experiment's scores out as Markdown, as HTML and as plain text."""

import re
from collections.abc import Sequence
from html import escape

from rich.cells import cell_len

from unified_trainer.report.scores import LEGEND, Row, score_tables
from unified_trainer.utils.terminal import escape_unprintable

_GAP = "  "
_MARKUP = re.compile(r"([\\`*<>|&$~!]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_]))")
"""What has to be escaped in Markdown. An underscore within a word means nothing there."""


def as_markdown(rows: Sequence[Row], notes: Sequence[str]) -> str:
    # A name in backticks may hold a backtick, so all of a note is escaped, and the names get quotes instead.
    notes = [_escape_markdown(note.replace("`", '"')) for note in notes]
    sections = [f"# Results\n\n{LEGEND}\n", *(f"> {note}\n" for note in notes)]
    for title, (head, *body) in score_tables(rows, ("test", "val")):
        rule = ["---", *["---:"] * (len(head) - 1)]
        lines = [map(_escape_markdown, head), rule, *(map(_escape_markdown, line) for line in body)]
        table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
        sections.append(f"## {_escape_markdown(title)}\n\n{table}")
    return "\n".join(sections)


def as_html(rows: Sequence[Row], notes: Sequence[str]) -> str:
    """Return the test tables. The classes keep a notebook from reading dollar signs as formulas."""

    def line(tag: str, cells: Sequence[str]) -> str:
        inner = (f'<{tag} style="white-space: nowrap">{escape(cell)}</{tag}>' for cell in cells)
        return f"<tr>{''.join(inner)}</tr>"

    sections = [f"<p>{LEGEND}</p>"]
    for title, (head, *body) in score_tables(rows, ("test",)):
        lines = "".join(line("td", cells) for cells in body)
        sections.append(f"<h4>{escape(title)}</h4>")
        sections.append(f"<table><thead>{line('th', head)}</thead><tbody>{lines}</tbody></table>")
    sections += [f"<p>{escape(note)}</p>" for note in notes]
    return f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x: auto">{"".join(sections)}</div>'


def as_plain_text(rows: Sequence[Row], notes: Sequence[str], width: int) -> str:
    """Return the test tables. Columns beyond the `width` go on below, so that no line wraps."""
    sections = []
    for title, cells in score_tables(rows, ("test",)):
        first, *others = zip(*cells, strict=True)
        names = _pad(first, left=True)
        blocks = [[names]]
        for column in (_pad(column, left=False) for column in others):
            is_full = cell_len(_GAP.join(shown[0] for shown in (*blocks[-1], column))) > width
            if is_full and len(blocks[-1]) > 1:
                blocks.append([names])
            blocks[-1].append(column)
        texts = ("\n".join(map(_GAP.join, zip(*block, strict=True))) for block in blocks)
        sections.append(escape_unprintable(title) + "\n" + "\n\n".join(texts))
    return "\n\n".join([*sections, *map(escape_unprintable, notes)])


def _pad(column: Sequence[str], *, left: bool) -> list[str]:
    """Pad the cells to one width on the screen, where a Chinese character is two wide."""
    width = max(map(cell_len, column))
    spaces = [" " * (width - cell_len(cell)) for cell in column]
    return [cell + pad if left else pad + cell for cell, pad in zip(column, spaces, strict=True)]


def _escape_markdown(text: str) -> str:
    return _MARKUP.sub(r"\\\1", escape_unprintable(" ".join(text.split())))

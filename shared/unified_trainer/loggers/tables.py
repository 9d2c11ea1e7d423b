"""Results that a notebook displays as tables."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

_MOST_ROWS = 60


def html_table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Return a table with a column for each key. Of many rows it shows the first and the last."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    if len(rows) > _MOST_ROWS:
        rows = [*rows[: _MOST_ROWS // 2], dict.fromkeys(columns, "…"), *rows[-_MOST_ROWS // 2 :]]
    head = "".join(f"<th>{escape(str(name))}</th>" for name in columns)
    lines = ("".join(f"<td>{escape(_cell(row.get(name)))}</td>" for name in columns) for row in rows)
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    return f'<table style="white-space: nowrap"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'


def _cell(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.6g}" if isinstance(value, float) else str(value)


class Record(dict[str, Any]):
    """A dict that displays as a table. Copied or pickled, it is a plain dict."""

    def _repr_html_(self) -> str:
        return html_table([self])

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Records(list[dict[str, Any]]):
    """A list of dicts that displays as a table. Copied or pickled, it is a plain list."""

    def _repr_html_(self) -> str:
        return html_table(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

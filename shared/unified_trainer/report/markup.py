"""Builds HTML. Every text passes through `tag`, which escapes it."""

from collections.abc import Iterable, Sequence
from html import escape


class Html(str):
    """Text that is markup already."""


def tag(name: str, *children: object, **attributes: str) -> Html:
    inner = "".join(child if isinstance(child, Html) else escape(str(child)) for child in children)
    settings = "".join(f' {key}="{escape(value)}"' for key, value in attributes.items())
    return Html(f"<{name}{settings}>{inner}</{name}>")


def table(head: Sequence[str], rows: Iterable[Sequence[str]], **attributes: str) -> Html:
    lines = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("table", tag("tr", *(tag("th", cell) for cell in head)), *lines, **attributes)

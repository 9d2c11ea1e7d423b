"""Finds the last number in a text, and compares numbers exactly, however many digits they have."""

import re
from collections import deque
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from typing import NamedTuple

_EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_NUMBER = re.compile(
    rf"""
    (?P<minus> (?<![0-9A-Za-z)\]%-]) - (?:\\?\$|[€£¥])? )?  # In `3-4` and `x-1`, the dash is no sign.
    (?P<top> (?:{_DIGITS}) (?:[eE][+-]?\d{{1,3}}(?!\d))? )
    (?: / (?P<bottom> {_DIGITS}) )?
    """,
    re.VERBOSE,
)
_UNCLEAR = re.compile(r"\(\d[\d.,]*\)|\d[\d.,]*-|-?\d+(?:(?:[.,'\u2019]|[^\S\n])\d+)+")
_SPREADSHEET_ERROR = re.compile(r"#\S+/0!|Err:\d+")
"""A spreadsheet's errors that hold digits: `#DIV/0!` in any language, and LibreOffice's `Err:502`."""
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?[\d.,]+)\}\{([\d.,]+)\}")
_DASHES = str.maketrans("\N{MINUS SIGN}\N{EN DASH}\N{FULLWIDTH HYPHEN-MINUS}", "---")


class Number(NamedTuple):
    """A fraction, whose denominator is not zero."""

    top: Decimal
    bottom: Decimal = Decimal(1)

    def equals(self, other: "Number") -> bool:
        return _EXACT.multiply(self.top, other.bottom) == _EXACT.multiply(other.top, self.bottom)


def is_unclear(text: str) -> bool:
    """Return whether a text would be misread as a number: `5,50`, `1 234`, `(3)`, `3-` or `#DIV/0!`."""
    is_odd = _UNCLEAR.fullmatch(text) or _SPREADSHEET_ERROR.fullmatch(text)
    return bool(is_odd) and not _NUMBER.fullmatch(text)


def last_number_in(text: str) -> Number | None:
    """Return the last number, such as `1,234`, `-$5.50` or `1/2`. A unit or a `%` after it is passed over."""
    text = _LATEX_FRACTION.sub(r"\1/\2", text.translate(_DASHES).replace("{,}", ","))
    if not (last := deque(_NUMBER.finditer(text), maxlen=1)):
        return None
    top, bottom = (Decimal((last[0][part] or "1").replace(",", "")) for part in ("top", "bottom"))
    if not bottom:
        return Number(bottom)
    return Number(top.copy_negate() if last[0]["minus"] else top, bottom)

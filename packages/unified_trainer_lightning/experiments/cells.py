"""Reads a column's cells as labels, numbers or dates, as people and their programs write them.

A number may have a decimal comma, grouped digits, a currency or a unit.
"""

import re
import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.tseries.api import guess_datetime_format

from unified_trainer_lightning.experiments import Floats

MARKERS = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "?")
"""The labels that may stand for a missing value in a column of any kind."""
_NO_VALUE = re.compile(
    r"(?i)|n\.?/?a\.?|<na>|none|nan|nat|null|missing|\?|[-.\u2013\u2014]{1,3}|#N/A|#[A-Z/0]+[!?]"
)
"""The labels that stand for a missing value among numbers or dates."""

_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_INFINITE = re.compile(r"(?i)[+-]?inf(inity)?")
_GROUPED = {  # In threes, or as in India's 1,00,000
    mark: re.compile(rf"[+-]?([1-9]\d{{0,2}}([{others}]\d{{3}})+|[1-9]\d?(,\d\d)+,\d{{3}})(\{mark}\d*)?")
    for mark, others in ((".", ",' \u2019"), (",", ".' \u2019"))
}
_SIGNS = str.maketrans({"\u2212": "-", "\xa0": " ", "\u202f": " ", "\u2009": " "}) | {
    ord(sign) + 0xFEE0: sign
    for sign in "0123456789.+-%"  # In full width
}
_DURATION = re.compile(r"(?:(-?\d+) days?,? \+?)?(?:(\d+):(?=[0-5]\d:))?(\d+):([0-5]\d(?:\.\d+)?)")
_CURRENCY = re.compile(
    r"[A-Z]{0,2}[$\xa2-\xa5\u058f\u060b\u09f3\u0e3f\u17db\u20a0-\u20cf\ufdfc\uff04\uffe0\uffe1\uffe5\uffe6]"
    r"|USD|EUR|GBP|JPY|CHF|CNY|INR|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|HUF|BRL|MXN|ZAR|RUB|TRY|KRW|SGD|HKD"
    r"|(?:Rs|Rp|kr|Fr)\.?|zł|Kč|円|元"
)
_DIGITS = r"[-+(\u2212]?[.,]?\d(?:[\d.,'\u2019\s]*\d)?"
_POWERS = {"k": 3, "K": 3, "M": 6, "B": 9}
_BEFORE = re.compile(rf"([-+(\u2212]?)\s?({_CURRENCY.pattern})\s?({_DIGITS}\)?)")
_AFTER = re.compile(rf"({_DIGITS}\)?)\s?({_CURRENCY.pattern}|(?:[^\W\d_]|°)[^\s\d()]{{0,9}}[23]?)(\)?)")

_DATE = re.compile(r"\d{1,4}([-/. ])(\d\d?|[A-Za-z]{3,9})\1 ?\d{2,4}|[A-Za-z]{3,9} \d\d?,? \d{4}|\d{4}-\d\d$")
_MONTH_NAME = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_PERIOD = re.compile(
    rf"(?i)({_MONTH_NAME})[- ](\d{{4}})|(\d{{4}})[- ]?Q([1-4])|(\d\d)({_MONTH_NAME})(\d{{4}})"
)
"""Periods such as Jan 2000, 2000Q1 and SAS's 01JAN2000."""
_NANOSECONDS = re.compile(r"(?<=:\d\d\.\d{6})\d+")
_SHORT_YEAR = re.compile(r"^(\d\d?([-/. ])\w+\2)(\d\d)\b")
_HALF_DAY = re.compile(r"(?i)\b\d\d?(:\d\d(?::\d\d)? ?)[AP]M")
_DOUBTFUL_YEARS = range(30, 69)
"""Years that Excel puts in the 1900s, and most other programs in the 2000s."""


def to_label(cell: Any) -> str:
    """Return one spelling of a cell, whatever type the file gave it."""
    if isinstance(cell, str):
        text = cell.strip()
        text = text if text.isascii() else unicodedata.normalize("NFC", text)
        return text.lower() if text in ("True", "TRUE", "False", "FALSE") else text
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if cell is None or cell != cell else to_label(str(cell))


@dataclass(frozen=True)
class Column:
    """The cells of a column. Each distinct one is read only once."""

    name: str
    codes: NDArray[np.intp]
    """Each row's index into `labels`."""
    labels: list[str]
    is_typed: NDArray[np.bool_]
    """A mask of the labels that the file holds as numbers, to which no decimal comma applies."""
    missing: Sequence[str] = ()
    """The user's own words for a missing value."""
    known_unit: str = ""
    """The unit that the column had when the models were trained."""

    @classmethod
    def from_cells(
        cls, name: str, cells: Sequence[Any], missing: Sequence[str] = (), unit: str = ""
    ) -> "Column":
        plain = (cell if isinstance(cell, str) or type(cell) is float else _coerce(cell) for cell in cells)
        codes, distinct = pd.factorize(np.fromiter(plain, object, len(cells)), use_na_sentinel=False)
        merged, labels = pd.factorize(np.array([to_label(cell) for cell in distinct], object))
        is_typed = np.zeros(len(labels), bool)
        is_typed[merged[[not isinstance(cell, str) for cell in distinct]]] = True
        return cls(name, merged[codes], list(labels), is_typed, missing, unit)

    def first_label(self, mask: NDArray[np.bool_]) -> str:
        return self.labels[int(mask.argmax())]

    def texts(self, gaps: Sequence[str] = ()) -> NDArray[np.object_]:
        """Return each row's label, or an empty one where it is among `gaps`."""
        return np.array(["" if label in gaps else label for label in self.labels], object)[self.codes]

    @cached_property
    def counts(self) -> NDArray[np.intp]:
        """The number of rows with each label."""
        return np.bincount(self.codes, minlength=len(self.labels))

    @cached_property
    def has_value(self) -> NDArray[np.bool_]:
        """A mask of the labels that are not missing, if the column holds numbers or dates."""
        mask = np.array([not (label in self.missing or _NO_VALUE.fullmatch(label)) for label in self.labels])
        if codes := [float(word) for word in self.missing if _PLAIN.fullmatch(word)]:  # -999 is also -999.0.
            for mark in ".,":
                mask &= ~np.isin([_parse_number(label, mark) for label in self.labels], codes)
        return mask

    @cached_property
    def has_units(self) -> bool:
        """Tell quantities such as `12 kg` from codes such as the seats 12A and 14C."""
        if self.known_unit:
            return True
        labels = list(compress(self.labels[:1000], self.has_value))
        splits = {label: _split_unit(label) for label in labels}
        units = {label: unit for label, (_, unit) in splits.items() if unit and not is_currency(unit)}
        bare = sum(bool(_PLAIN.fullmatch(label)) for label in labels)
        if len(units) <= 10 or len(units) + bare < 0.8 * len(labels):
            return False
        fractions = sum("." in label or "," in label for label in units)
        spaced = sum(" " in label for label in units) if len(units) > 30 else 0  # 9 AM is no quantity.
        return len(set(units.values())) == 1 or max(fractions, spaced) > len(units) / 2

    @cached_property
    def amounts(self) -> tuple[Sequence[str], Sequence[str]]:
        """The labels without their currencies or units, and the currency or unit of each."""
        texts, units = list(self.labels), [""] * len(self.labels)
        for index, label in enumerate(self.labels):
            if not (label.lstrip("-")[:1].isdigit() and label[-1].isdigit()) or self.has_units:
                text, unit = _split_unit(label)
                if unit and (self.has_units or is_currency(unit)):
                    texts[index], units[index] = text, unit
        return texts, units

    @cached_property
    def numbers(self) -> dict[str, Floats]:
        """The labels as numbers, under each decimal mark."""
        texts = self.amounts[0]
        point = np.array([_parse_number(text, ".") for text in texts])
        comma = point.copy()
        for index, text in enumerate(texts):
            if ("," in text or "." in text) and not self.is_typed[index] and ":" not in text:
                is_possible = "," in text or text.rstrip(" %)")[-4:-3] == "."
                comma[index] = _parse_number(text, ",") if is_possible else np.nan
        point[~self.has_value] = comma[~self.has_value] = np.nan
        return {".": point, ",": comma}

    @cached_property
    def dates(self) -> dict[bool, Floats]:
        """The labels as dates, by whether the day comes before the month."""
        first = self._dates(day_first=True)
        is_order_open = any(not label[:4].isdigit() for label in compress(self.labels, self.has_value))
        return {True: first, False: self._dates(day_first=False) if is_order_open else first}

    def _dates(self, *, day_first: bool) -> Floats:
        return np.where(self.has_value, _parse_dates(self.labels, day_first=day_first), np.nan)

    def parsed_fraction(self, values: Floats) -> float:
        """Return the fraction of the non-missing rows whose label is not NaN in `values`."""
        counts = self.counts[self.has_value]
        return float(counts[~np.isnan(values[self.has_value])].sum() / max(1, counts.sum()))

    def looks_like_dates(self) -> bool:
        return any(map(_looks_like_a_date, self.labels[:20]))

    def has_doubtful_century(self) -> NDArray[np.bool_]:
        """Return a mask of the dates whose year has two digits, and may lie in either of two centuries."""
        years = [int(match[3]) if match else -1 for match in map(_SHORT_YEAR.match, self.labels)]
        return np.isin(years, _DOUBTFUL_YEARS) & self.has_value


def _coerce(cell: Any) -> Any:
    """Return a cell as text, unless it is a float or a `Decimal`."""
    if isinstance(cell, float | np.floating):
        return float(cell)
    if isinstance(cell, Decimal):
        return cell
    return to_label(cell.tolist() if isinstance(cell, np.ndarray) else cell)


def _split_unit(text: str) -> tuple[str, str]:
    """Return the number's own text, and its currency or unit. `12 kg` gives `12` and `kg`."""
    if _PLAIN.fullmatch(text):
        return text, ""
    if (power := _POWERS.get(text[-1:])) and (match := _BEFORE.fullmatch(text[:-1])):  # $12.5M
        return f"{match[1]}{match[3]}e{power}", match[2]
    if match := _BEFORE.fullmatch(text) or _AFTER.fullmatch(text):
        unit = match[2]
        return match[1] + match[3], unit.removesuffix("s") if len(unit) > 3 else unit  # 1 year, 2 years
    return text, ""


def is_currency(unit: str) -> bool:
    return bool(_CURRENCY.fullmatch(unit))


def _parse_number(text: str, decimal: str) -> float:
    """Return the number that a text without a unit spells, or NaN. A duration is counted in seconds."""
    if (decimal == "." and _PLAIN.fullmatch(text)) or _INFINITE.fullmatch(text):
        return float(text)
    if text[:1].isalpha():
        return np.nan
    if match := _DURATION.fullmatch(text):
        days, hours, minutes, seconds = map(float, match.groups("0"))
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    text = text.translate(_SIGNS).strip()
    if is_percent := text.endswith("%"):
        text = text[:-1].strip()
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1]}"
    if _GROUPED[decimal].fullmatch(text):
        text = re.sub(rf"[^-\d{decimal}]", "", text)
    elif decimal == "," and "." in text:
        return np.nan
    if not _PLAIN.fullmatch(text := text.replace(decimal, ".")):
        return np.nan
    if not is_percent:
        return float(text)
    return float(text) / 100 if "e" in text.lower() else float(f"{text}e-2")


def _looks_like_a_date(label: str) -> bool:
    return bool(_DATE.match(label) or _PERIOD.fullmatch(label))


def _parse_dates(labels: Sequence[str], *, day_first: bool) -> Floats:
    """Return each label's days since 1970, or NaN. A year that comes first is followed by its month."""
    texts = pd.Series([_normalise_date(label) if _looks_like_a_date(label) else None for label in labels])
    dates = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True)
    for _ in range(8):  # A column has few formats.
        left = texts[dates.isna() & texts.notna()]
        if left.empty:
            break
        sample = _HALF_DAY.sub(r"11\1AM", left.iloc[0])  # pandas finds the format only in the morning.
        with warnings.catch_warnings(action="ignore"):
            form = guess_datetime_format(sample, day_first and not sample[:4].isdigit())
        if form and not re.match("%m.%d" if day_first else "%d.%m", form):
            dates = dates.fillna(pd.to_datetime(left, format=form, errors="coerce", utc=True))
        texts[left.index[0]] = None
    return ((dates - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(days=1)).to_numpy(float)


def _normalise_date(label: str) -> str:
    """Return a form that pandas reads. With nanoseconds it has no room for a far date such as 9999-12-31."""
    if match := _PERIOD.fullmatch(label):
        if match[4]:
            return f"{match[3]}-{3 * int(match[4]) - 2:02}-01"
        day, month, year = ("01", match[1], match[2]) if match[1] else match.groups()[4:]
        return f"{day} {month.title()} {year}"
    if match := _SHORT_YEAR.match(label):
        century = 20 if int(match[3]) < _DOUBTFUL_YEARS.stop else 19
        label = f"{match[1]}{century}{label[match.start(3) :]}"
    return _NANOSECONDS.sub("", label)

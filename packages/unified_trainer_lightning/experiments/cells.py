"""Numbers, dates and labels, as people and spreadsheets write them."""

import re
import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.tseries.api import guess_datetime_format

Floats = NDArray[np.float64]

ABSENT = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "?"}
"""In a column of any kind."""
_NO_VALUE = re.compile(r"(?i)n\.?/?a\.?|none|nan|nat|null|missing|[-.\u2013\u2014]{1,3}|#[A-Z/0]+[!?]")
"""Among numbers or dates."""
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_INFINITE = re.compile(r"(?i)[+-]?inf(inity)?")
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{others}]\d{{3}})+(\{mark}\d*)?")
    for mark, others in ((".", ",' \u2019"), (",", ".' \u2019"))
}
_SIGNS = str.maketrans({"\u2212": "-", "\xa0": " ", "\u202f": " ", **dict.fromkeys("$€£¥")})
_DATE = re.compile(r"\d{1,4}([-/. ])(\d\d?|[A-Za-z]{3,9})\1 ?\d{2,4}|[A-Za-z]{3,9} \d\d?,? \d{4}|\d{4}-\d\d$")
_NANOSECONDS = re.compile(r"(?<=:\d\d\.\d{6})\d+")
_SHORT_YEAR = re.compile(r"^(\d\d?([-/. ])\w+\2)(\d\d)\b")


def label_of(cell: Any) -> str:
    """One spelling, whatever type the file gave it."""
    if isinstance(cell, str):
        text = cell.strip()
        text = text if text.isascii() else unicodedata.normalize("NFC", text)
        return text.lower() if text in ("True", "TRUE", "False", "FALSE") else text
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if cell is None or cell != cell else label_of(str(cell))


def number_of(text: str, decimal: str) -> float:
    """NaN if it is none."""
    if (decimal == "." and _PLAIN.fullmatch(text)) or _INFINITE.fullmatch(text):
        return float(text)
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


@dataclass(frozen=True)
class Column:
    """Each distinct cell is read only once."""

    name: str
    codes: NDArray[np.intp]
    """For each row, the place of its label."""
    labels: list[str]
    is_typed: NDArray[np.bool_]
    """For each label, whether the file holds it as a number, to which no decimal comma applies."""

    @classmethod
    def of(cls, name: str, cells: Sequence[Any]) -> "Column":
        plain = (one if isinstance(one, str) or type(one) is float else label_of(one) for one in cells)
        codes, distinct = pd.factorize(np.fromiter(plain, object, len(cells)), use_na_sentinel=False)
        merged, labels = pd.factorize(np.array([label_of(one) for one in distinct], object))
        is_typed = np.zeros(len(labels), bool)
        is_typed[merged[[type(one) is float for one in distinct]]] = True
        return cls(name, merged[codes], list(labels), is_typed)

    def texts(self) -> NDArray[np.object_]:
        """By row, and empty where there is none."""
        return np.array(["" if label in ABSENT else label for label in self.labels], object)[self.codes]

    @cached_property
    def has_value(self) -> NDArray[np.bool_]:
        """By label, if the column holds numbers or dates."""
        return np.array([not (one in ABSENT or _NO_VALUE.fullmatch(one)) for one in self.labels], bool)

    @cached_property
    def numbers(self) -> dict[str, Floats]:
        """By label, under each decimal mark."""
        point = np.array([number_of(label, ".") for label in self.labels])
        comma = point.copy()
        for at, label in enumerate(self.labels):
            if ("," in label or "." in label) and not self.is_typed[at]:
                comma[at] = np.nan if "," not in label and label[-4:-3] != "." else number_of(label, ",")
        return {".": point, ",": comma}

    def dates(self, *, day_first: bool) -> Floats:
        """By label, in days since 1970. A year that comes first is always followed by its month."""
        texts = pd.Series([_regular_date(one) if _DATE.match(one) else None for one in self.labels])
        found = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True)
        for _ in range(8):  # A column has few formats.
            if (left := texts[found.isna() & texts.notna()]).empty:
                break
            with warnings.catch_warnings(action="ignore"):
                form = guess_datetime_format(left.iloc[0], day_first and not left.iloc[0][:4].isdigit())
            if form and not re.match("%m.%d" if day_first else "%d.%m", form):
                found = found.fillna(pd.to_datetime(left, format=form, errors="coerce", utc=True))
            texts[left.index[0]] = None
        return ((found - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(days=1)).to_numpy(float)

    def share_read(self, values: Floats) -> float:
        """Of the rows with a value, those for which `values` has one."""
        counts = np.bincount(self.codes, minlength=len(self.labels))[self.has_value]
        return float(counts[~np.isnan(values[self.has_value])].sum() / max(1, counts.sum()))

    def looks_like_dates(self) -> bool:
        return any(_DATE.match(label) for label in self.labels[:20])


def _regular_date(label: str) -> str:
    """Nanoseconds are dropped, as with them pandas has no room for a far date such as 9999-12-31."""
    return _NANOSECONDS.sub("", _SHORT_YEAR.sub(_with_century, label))


def _with_century(found: re.Match[str]) -> str:
    return f"{found[1]}{19 if int(found[3]) > 68 else 20}{found[3]}"

"""Reads a column's cells as labels, numbers or dates."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from unified_trainer_lightning.experiments import Floats
from unified_trainer_lightning.experiments.date_texts import (
    has_doubtful_year,
    looks_like_a_date,
    parse_dates,
)
from unified_trainer_lightning.experiments.number_texts import (
    PLAIN_NUMBER,
    is_currency,
    parse_number,
    split_unit,
)

MARKERS = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "?")
"""The labels that may stand for a missing value in a column of any kind."""
_NO_VALUE = re.compile(
    r"(?i)|n\.?/?a\.?|<na>|none|nan|nat|null|missing|\?|[-.\u2013\u2014]{1,3}|#N/A|#[A-Z/0]+[!?]"
)
"""The labels that stand for a missing value among numbers or dates."""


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
        if codes := [
            float(word) for word in self.missing if PLAIN_NUMBER.fullmatch(word)
        ]:  # -999 is also -999.0.
            for mark in ".,":
                mask &= ~np.isin([parse_number(label, mark) for label in self.labels], codes)
        return mask

    @cached_property
    def has_units(self) -> bool:
        """Tell quantities such as `12 kg` from codes such as the seats 12A and 14C."""
        if self.known_unit:
            return True
        labels = list(compress(self.labels[:1000], self.has_value))
        splits = {label: split_unit(label) for label in labels}
        units = {label: unit for label, (_, unit) in splits.items() if unit and not is_currency(unit)}
        bare = sum(bool(PLAIN_NUMBER.fullmatch(label)) for label in labels)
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
                text, unit = split_unit(label)
                if unit and (self.has_units or is_currency(unit)):
                    texts[index], units[index] = text, unit
        return texts, units

    @cached_property
    def numbers(self) -> dict[str, Floats]:
        """The labels as numbers, under each decimal mark."""
        texts = self.amounts[0]
        point = np.array([parse_number(text, ".") for text in texts])
        comma = point.copy()
        for index, text in enumerate(texts):
            if ("," in text or "." in text) and not self.is_typed[index] and ":" not in text:
                is_possible = "," in text or text.rstrip(" %)")[-4:-3] == "."
                comma[index] = parse_number(text, ",") if is_possible else np.nan
        point[~self.has_value] = comma[~self.has_value] = np.nan
        return {".": point, ",": comma}

    @cached_property
    def dates(self) -> dict[bool, Floats]:
        """The labels as dates, by whether the day comes before the month."""
        first = self._dates(day_first=True)
        is_order_open = any(not label[:4].isdigit() for label in compress(self.labels, self.has_value))
        return {True: first, False: self._dates(day_first=False) if is_order_open else first}

    def _dates(self, *, day_first: bool) -> Floats:
        return np.where(self.has_value, parse_dates(self.labels, day_first=day_first), np.nan)

    def parsed_fraction(self, values: Floats) -> float:
        """Return the fraction of the non-missing rows whose label is not NaN in `values`."""
        counts = self.counts[self.has_value]
        return float(counts[~np.isnan(values[self.has_value])].sum() / max(1, counts.sum()))

    def looks_like_dates(self) -> bool:
        return any(map(looks_like_a_date, self.labels[:20]))

    def has_doubtful_century(self) -> NDArray[np.bool_]:
        """Return a mask of the dates whose year has two digits, and may lie in either of two centuries."""
        return np.array([has_doubtful_year(label) for label in self.labels], bool) & self.has_value


def _coerce(cell: Any) -> Any:
    """Return a cell as text, unless it is a float or a `Decimal`."""
    if isinstance(cell, float | np.floating):
        return float(cell)
    if isinstance(cell, Decimal):
        return cell
    return to_label(cell.tolist() if isinstance(cell, np.ndarray) else cell)

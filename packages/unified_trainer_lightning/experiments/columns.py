"""What kind of values a table's column holds, and those values."""

import re
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unified_trainer.data.table import Table
from unified_trainer.errors import InputError
from unified_trainer_lightning.experiments.cells import Column, Floats
from unified_trainer_lightning.experiments.data_config import Kind

_MOSTLY = 0.8
"""From this share of numbers or dates on, any other cell is taken for a slip."""
_NAME_OF_AN_ID = re.compile(
    r"(?i:(^|[\W_])(id|idx|index|uuid|row|no|nr)\.?$|^id[\W_]|^(unnamed: |column )\d+$)|[a-z]I[Dd]$"
)
_VECTOR = re.compile(r"\[+ *-?\d+\.\d[\d.e+-]*,? +-?\d")
"""How a list of fractions starts."""


class Columns:
    """A table's columns, read under one decimal mark and one order of day and month."""

    def __init__(
        self, table: Table, decimal: str | None, day_first: bool | None, option: str = "data."
    ) -> None:
        """`option` precedes those two names where the user gives them."""
        self.place, self.path, self.count = table.place, table.path, len(table.lines)
        self.all = {name: Column.of(name, table.columns.pop(name)) for name in list(table.columns)}
        self._decimal, self._day_first, self._option = decimal, day_first, option
        self._has_semicolons = table.delimiter == ";"

    def kind_of(self, name: str) -> Kind:
        column = self.all[name]
        ways = (True, False) if column.looks_like_dates() else ()
        if any(column.share_read(column.dates(day_first=way)) >= _MOSTLY for way in ways):
            return "date"
        if max(map(column.share_read, column.numbers.values())) >= _MOSTLY:
            return "category" if any(re.fullmatch(r"0\d+", label) for label in column.labels) else "number"
        words = np.mean([label.count(" ") + 1 for label in column.labels[:10_000]])
        is_varied = len(column.labels) > min(100, self.count / 2)
        is_long = words >= 3 or np.mean([len(one) for one in column.labels]) > 40
        return "text" if is_varied and is_long else "category"

    def stray_label(self, name: str) -> str | None:
        """One that is no number, if most rows have numbers, and of many values."""
        column = self.all[name]
        numbers = max(column.numbers.values(), key=column.share_read)
        strays = np.flatnonzero(np.isnan(numbers) & column.has_value)
        is_mixed = len(strays) and len(column.labels) - len(strays) > 20 and column.share_read(numbers) > 0.5
        return column.labels[strays[0]] if is_mixed else None

    def holds_vectors(self, name: str) -> bool:
        return any(_VECTOR.match(label) for label in self.all[name].labels[:20])

    def values(self, name: str, kind: Kind, *, is_known: bool = False) -> NDArray[Any]:
        """By row: floats for numbers and dates, with NaN for a gap, and else texts."""
        column = self.all[name]
        if kind not in ("number", "date"):
            return column.texts()
        found = self._numbers(column) if kind == "number" else self._dates(column)
        other = "" if is_known else f", or set `data.types: {{{name}: category}}`"
        for is_bad, problem in (
            (np.isnan(found) & column.has_value, f"but that column holds {kind}s"),
            (abs(found) > np.finfo(np.float32).max, "which is too large for a model"),
        ):
            if is_bad.any():
                row = int(is_bad[column.codes].argmax())
                raise InputError(
                    f"{self.place(row)}: `{name}` is {column.labels[column.codes[row]][:60]!r}, {problem}. "
                    f"Correct or empty the cell{other}."
                )
        return found[column.codes]

    def looks_like_an_id(self, name: str, kind: Kind) -> bool:
        """Nearly every row has a value of its own: a code, or a whole number that counts or is so named."""
        column = self.all[name]
        if kind in ("date", "text") or len(column.labels) < max(10, 0.95 * self.count):
            return False
        if kind == "category":
            return True
        numbers = self.values(name, kind)
        is_counter = bool((np.diff(np.sort(numbers)) == 1).mean() > 0.95)
        return bool((numbers % 1 == 0).all()) and (is_counter or bool(_NAME_OF_AN_ID.search(name)))

    def _numbers(self, column: Column) -> Floats:
        point, comma = column.numbers.values()
        mark = self._decimal or _only_mark(column)
        if mark or np.array_equal(point, comma, equal_nan=True):
            return column.numbers[mark or "."]
        label = column.labels[int((~np.isnan(point) & (point != comma)).argmax())]
        if len(self._marks) == 1:
            return column.numbers[next(iter(self._marks))]
        if "," not in label and not self._has_semicolons:
            return point
        raise self._ambiguous(column, label, "decimal", "`.` or `,`")

    @cached_property
    def _marks(self) -> set[str]:
        """The decimal marks of the columns that leave no doubt."""
        return {mark for column in self.all.values() if (mark := _only_mark(column))}

    def _dates(self, column: Column) -> Floats:
        if self._day_first is not None:
            return column.dates(day_first=self._day_first)
        first, second = column.dates(day_first=True), column.dates(day_first=False)
        lead = column.share_read(first) - column.share_read(second)
        if lead or np.array_equal(first, second, equal_nan=True):
            return first if lead > 0 else second
        label = column.labels[int((~np.isnan(first) & (first != second)).argmax())]
        raise self._ambiguous(column, label, "day_first", "true or false")

    def _ambiguous(self, column: Column, label: str, field: str, choices: str) -> InputError:
        row = int((column.codes == column.labels.index(label)).argmax())
        option = self._option + (field.replace("_", "-") if self._option == "--" else field)
        return InputError(
            f"{self.place(row)}: `{column.name}` is {label!r}, which can be read in two ways. Set `{option}` "
            f"to {choices}."
        )


def _only_mark(column: Column) -> str | None:
    point, comma = map(column.share_read, column.numbers.values())
    return None if point == comma or max(point, comma) < _MOSTLY else "." if point > comma else ","

"""Infers the kind of each column of a table, and parses its values."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cached_property, partial
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unified_trainer.data.readers.table import Table
from unified_trainer.utils.errors import InputError
from unified_trainer_lightning.experiments import Floats
from unified_trainer_lightning.experiments.cells import MARKERS, Column, to_label
from unified_trainer_lightning.experiments.number_texts import is_currency
from unified_trainer_lightning.experiments.sections import Kind

_MOSTLY = 0.8
"""The fraction of numbers or dates from which any other cell is taken for a typing error."""
_VECTOR = re.compile(r"\[+ *-?\d+\.\d[\d.e+-]*,? +-?\d")
"""The start of a list of floats."""
_CHOICES = {"decimal": "`.` or `,`", "day_first": "true or false"}


class Columns:
    """A table's columns. `decisions` notes how each was read, so that new rows can be read alike."""

    def __init__(
        self, table: Table, settings: Mapping[str, Any], earlier: Mapping[str, Any] | None = None
    ) -> None:
        """Take over a table's cells. `settings` may hold `decimal`, `day_first`, `missing` and `not_missing`.

        For new rows, `earlier` holds the experiment's own settings, and its decisions as `columns`.
        """
        self.table = table
        self._settings = settings
        self._earlier = earlier or {}
        self._is_training = earlier is None
        self.missing, self.not_missing = (
            [to_label(word) for word in settings.get(field) or self._earlier.get(field) or ()]
            for field in ("missing", "not_missing")
        )
        self.decisions: dict[str, dict[str, Any]] = defaultdict(dict)
        self.all: dict[str, Column] = {}
        for name in list(table.columns):
            unit = self._recall(name, "unit") or ""
            self.all[name] = Column.from_cells(name, table.columns.pop(name), self.missing, unit)

    def infer_kind(self, name: str) -> Kind:
        column = self.all[name]
        is_parsed = partial(_is_mostly_parsed, column)
        if column.looks_like_dates() and any(map(is_parsed, column.dates.values())):
            return "date"
        if column.has_units or any(map(is_parsed, column.numbers.values())):
            return "category" if self.padded_label(name) else "number"
        words = np.mean([label.count(" ") + 1 for label in column.labels[:10_000]])
        is_varied = len(column.labels) > min(100, self.table.count / 2)
        is_long = words >= 3 or np.mean([len(label) for label in column.labels]) > 40
        return "text" if is_varied and is_long else "category"

    def is_empty(self, name: str) -> bool:
        column = self.all[name]
        if len(column.labels) == 1:
            return not column.has_value[0]
        return set(column.labels) <= {"", *MARKERS, *column.missing}

    def padded_label(self, name: str) -> str | None:
        """Return a label with a leading zero, as codes have it, if there is one."""
        return next((label for label in self.all[name].labels if re.fullmatch(r"0\d+", label)), None)

    def stray_label(self, name: str) -> str | None:
        """Return a label that is no number, if most rows have numbers, and of many values."""
        column = self.all[name]
        numbers = max(column.numbers.values(), key=column.parsed_fraction)
        strays = np.flatnonzero(np.isnan(numbers) & column.has_value)
        if len(strays) and len(column.labels) - len(strays) > 20 and column.parsed_fraction(numbers) > 0.5:
            return column.labels[strays[0]]
        return None

    def holds_vectors(self, name: str) -> bool:
        """Return whether the cells are lists of floats, and no intervals such as `[0.5, 1.5)`."""
        return any(_VECTOR.match(label) and label[-1] != ")" for label in self.all[name].labels[:20])

    def values(self, name: str, kind: Kind) -> NDArray[Any]:
        """Return each row's value: a float for a number or a date, with NaN if missing, and else a text."""
        column = self.all[name]
        self.decisions[name]["kind"] = kind
        if kind not in ("number", "date"):
            return column.texts(self._missing_labels(column))
        field = "decimal" if kind == "number" else "day_first"
        parsed = _parsed_values(column, field)[self._convention(column, field)]
        is_unparsed = np.isnan(parsed) & column.has_value
        self._refuse_cells(column, is_unparsed, f"but that column holds {kind}s", may_be_missing=True)
        self._refuse_cells(column, abs(parsed) > np.finfo(np.float32).max, "which is too large for a model")
        if kind == "number":
            self._check_unit(column, parsed)
        elif self._is_training or "columns" in self._earlier:  # Format 1 took the later century.
            is_bad = column.has_doubtful_century()
            if is_bad.any():
                problem = "which can lie in either of two centuries. Save the table with years of four digits"
                raise InputError(f"{self.locate(column, column.first_label(is_bad))}, {problem}.")
        return parsed[column.codes]

    def locate(self, column: Column, label: str) -> str:
        """Say where a label first occurs, as the start of a message."""
        row = int((column.codes == column.labels.index(label)).argmax())
        return f"{self.table.locate(row)}: `{column.name}` is {label[:60]!r}"

    def _recall(self, name: str, field: str) -> Any:
        """Return what the experiment decided for a column, or else what its config said."""
        return self._earlier.get("columns", {}).get(name, {}).get(field, self._earlier.get(field))

    def _missing_labels(self, column: Column) -> list[str]:
        """Return the labels that stand for a missing value in a column of categories or texts."""
        has_na = self._is_training and "NA" in column.labels
        if has_na and ("" in column.labels or is_among_codes(column, "NA")):
            self.decisions[column.name]["na_is_value"] = True
        kept = list(self.not_missing)
        if self.decisions[column.name].get("na_is_value") or self._recall(column.name, "na_is_value"):
            kept.append("NA")
        return [*(marker for marker in MARKERS if marker not in kept), *self.missing]

    def _convention(self, column: Column, field: str) -> Any:
        """Return the column's decimal mark, or whether its days come first."""
        if (convention := self._settings.get(field)) is not None:
            return convention
        if (convention := self._recall(column.name, field)) is not None:
            return self._confirm_convention(column, field, convention)
        if (convention := _evident_convention(column, field)) is None:
            if (label := _ambiguous_label(column, field)) is None:
                return next(iter(_parsed_values(column, field)))
            if field == "decimal" and len(self._marks) == 1:
                [convention] = self._marks
            elif field == "decimal" and "," not in label and self.table.delimiter != ";":
                convention = "."
            else:
                raise self._ambiguity_error(column, field)
        self.decisions[column.name][field] = convention
        return convention

    def _confirm_convention(self, column: Column, field: str, earlier: Any) -> Any:
        """Return the experiment's convention for new rows, unless their cells speak against it."""
        if _ambiguous_label(column, field) is None:
            return _evident_convention(column, field) if _contradicts(column, field, earlier) else earlier
        kinds, kind = self._earlier["features"], self.decisions[column.name]["kind"]
        others = (self.all[name] for name in kinds if kinds[name] == kind)
        if any(_contradicts(other, field, self._recall(other.name, field)) for other in others):
            raise self._ambiguity_error(column, field)
        return earlier

    @cached_property
    def _marks(self) -> set[str]:
        """The decimal marks of the columns that leave no doubt, or else those of the experiment's."""
        marks = {_evident_convention(column, "decimal") for column in self.all.values()} - {None}
        return marks or {self._recall(name, "decimal") for name in self.all} - {None}

    def _check_unit(self, column: Column, numbers: Floats) -> None:
        """Refuse a column in several currencies or units. An amount of money may lack its sign."""
        units = column.amounts[1]
        if not any(units):
            return
        usual = column.known_unit or Counter(filter(None, units)).most_common(1)[0][0]
        may_be_bare = not self._is_training or is_currency(usual)
        is_bad = np.array([unit != usual and not (may_be_bare and not unit) for unit in units])
        self._refuse_cells(column, is_bad & (abs(numbers) > 0), f"but that column is in {usual}")
        self.decisions[column.name]["unit"] = usual

    def _refuse_cells(
        self, column: Column, is_bad: NDArray[np.bool_], problem: str, *, may_be_missing: bool = False
    ) -> None:
        """Raise for the first label that `is_bad` marks, if there is one."""
        if not is_bad.any():
            return
        fix = "Correct or empty the cell"
        if self._is_training:
            if may_be_missing:
                fix = f"If it means that there is no value, add it to `data.missing`. Or {fix.lower()}"
            fix += f", or set `data.types: {{{column.name}: category}}`"
        raise InputError(f"{self.locate(column, column.first_label(is_bad))}, {problem}. {fix}.")

    def _ambiguity_error(self, column: Column, field: str) -> InputError:
        option = f"data.{field}" if self._is_training else f"--{field.replace('_', '-')}"
        cell = self.locate(column, str(_ambiguous_label(column, field)))
        return InputError(f"{cell}, which can be read in two ways. Set `{option}` to {_CHOICES[field]}.")


def is_among_codes(column: Column, marker: str) -> bool:
    """Return whether most other labels are spelt like the marker, as `EU` and `SA` are like `NA`."""
    others = list(compress(column.labels, column.has_value))
    shape = len(marker), marker.isupper(), marker.islower()
    shapes = [(len(label), label.isupper(), label.islower()) for label in others if label.isalpha()]
    return marker.isalpha() and shapes.count(shape) >= max(1, len(others) / 2)


def _is_mostly_parsed(column: Column, values: Floats) -> bool:
    """Return whether a column holds these numbers or dates, with at most some remarks among them.

    Among codes of which only some are numbers, such as those of tickets, the numbers are integers, and the
    other cells vary and have digits too.
    """
    fraction = column.parsed_fraction(values)
    is_read = ~np.isnan(values)
    is_other = column.has_value & ~is_read
    read = int(is_read.sum())
    if fraction >= _MOSTLY or read >= max(6, 4 * is_other.sum()):
        return True
    if read <= 20 or fraction <= 0.25:
        return False
    codes = sum(bool(re.search(r"\d", label)) for label in compress(column.labels, is_other))
    has_fractions = np.count_nonzero(np.modf(values[is_read])[0]) > read / 2
    return bool(has_fractions or (fraction > 0.5 and read >= 4 * codes))


def _parsed_values(column: Column, field: str) -> Mapping[Any, Floats]:
    """Return a column's values under each convention, which is a decimal mark or a day order."""
    return column.numbers if field == "decimal" else column.dates


def _evident_convention(column: Column, field: str) -> Any:
    """Return the convention under which more of a column's cells can be read, or None."""
    readings = _parsed_values(column, field)
    fractions = {convention: column.parsed_fraction(values) for convention, values in readings.items()}
    best = max(fractions, key=lambda convention: fractions[convention])
    if len(set(fractions.values())) == 1:
        return None
    return best if field == "day_first" or _is_mostly_parsed(column, readings[best]) else None


def _ambiguous_label(column: Column, field: str) -> str | None:
    """Return a label that has another value under each convention, if there is one."""
    first, second = _parsed_values(column, field).values()
    differs = ~np.isnan(first) & ~np.isnan(second) & (first != second)
    return column.first_label(differs) if differs.any() else None


def _contradicts(column: Column, field: str, convention: Any) -> bool:
    if convention is None or (field == "day_first" and not column.looks_like_dates()):
        return False
    return _evident_convention(column, field) not in (None, convention)

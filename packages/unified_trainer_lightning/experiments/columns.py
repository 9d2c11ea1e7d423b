"""What kind of values a table's column holds, and those values."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unified_trainer.data.readers.table import Table
from unified_trainer.utils.errors import InputError
from unified_trainer_lightning.experiments.cells import MARKERS, Column, Floats, label_of
from unified_trainer_lightning.experiments.data_config import Kind
from unified_trainer_lightning.experiments.dates import has_doubtful_century
from unified_trainer_lightning.experiments.numerals import is_currency

_MOSTLY = 0.8
"""From this share of numbers or dates on, any other cell is taken for a slip."""
_VECTOR = re.compile(r"\[+ *-?\d+\.\d[\d.e+-]*,? +-?\d")
"""How a list of fractions starts."""
_CHOICES = {"decimal": "`.` or `,`", "day_first": "true or false"}


class Columns:
    """A table's columns. `decisions` notes how each was read, so that new rows can be read alike."""

    def __init__(
        self, table: Table, settings: Mapping[str, Any], earlier: Mapping[str, Any] | None = None
    ) -> None:
        """`settings` may hold the user's `decimal`, `day_first`, `missing` and `not_missing`.

        For new rows, `earlier` holds the experiment's own settings, and its decisions as `columns`.
        """
        self.place, self.source, self.count = table.place, table.source, table.count
        self.format, self.categorical = table.format, table.categorical
        self._settings, self._earlier, self._is_new = settings, earlier or {}, earlier is None
        self._has_semicolons = table.delimiter == ";"
        self.missing, self.not_missing = (
            [label_of(word) for word in settings.get(field) or self._earlier.get(field) or ()]
            for field in ("missing", "not_missing")
        )
        self.decisions: dict[str, dict[str, Any]] = defaultdict(dict)
        self.all = {
            name: Column.of(name, table.columns.pop(name), self.missing, self._known(name, "unit") or "")
            for name in list(table.columns)
        }

    def kind_of(self, name: str) -> Kind:
        column = self.all[name]
        if column.looks_like_dates() and any(_prevail(column, days) for days in column.dates.values()):
            return "date"
        if column.has_units or any(_prevail(column, numbers) for numbers in column.numbers.values()):
            return "category" if self.padded_label(name) else "number"
        words = np.mean([label.count(" ") + 1 for label in column.labels[:10_000]])
        is_varied = len(column.labels) > min(100, self.count / 2)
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
        numbers = max(column.numbers.values(), key=column.share_read)
        strays = np.flatnonzero(np.isnan(numbers) & column.has_value)
        is_mixed = len(strays) and len(column.labels) - len(strays) > 20 and column.share_read(numbers) > 0.5
        return column.labels[strays[0]] if is_mixed else None

    def holds_vectors(self, name: str) -> bool:
        """Return whether the cells are lists of fractions, and no intervals such as `[0.5, 1.5)`."""
        return any(_VECTOR.match(label) and label[-1] != ")" for label in self.all[name].labels[:20])

    def values(self, name: str, kind: Kind) -> NDArray[Any]:
        """Return each row's value: a float for a number or a date, with NaN for a gap, and else a text."""
        column = self.all[name]
        self.decisions[name]["kind"] = kind
        if kind not in ("number", "date"):
            return column.texts(self._gaps(column))
        field = "decimal" if kind == "number" else "day_first"
        found = _readings(column, field)[self._way(column, field)]
        if (is_bad := np.isnan(found) & column.has_value).any():
            fix = "If it means that there is no value, add it to `data.missing`. " * self._is_new
            raise self._bad_cell(column, is_bad, f"but that column holds {kind}s", fix)
        if (is_bad := abs(found) > np.finfo(np.float32).max).any():
            raise self._bad_cell(column, is_bad, "which is too large for a model")
        if kind == "number":
            self._check_unit(column, found)
        elif self._is_new or "columns" in self._earlier:  # Models of format 1 have learnt the later century.
            is_bad = np.array([*map(has_doubtful_century, column.labels)]) & column.has_value
            if is_bad.any():
                raise InputError(
                    f"{self.first_place(column, column.labels[int(is_bad.argmax())])}, which can lie in "
                    "either of two centuries. Save the table with years of four digits."
                )
        return found[column.codes]

    def first_place(self, column: Column, label: str) -> str:
        """Say where a label first occurs, as the start of a message."""
        row = int((column.codes == column.labels.index(label)).argmax())
        return f"{self.place(row)}: `{column.name}` is {label[:60]!r}"

    def _known(self, name: str, field: str) -> Any:
        """Return what the experiment decided for a column, or else what its config said."""
        return self._earlier.get("columns", {}).get(name, {}).get(field, self._earlier.get(field))

    def _gaps(self, column: Column) -> list[str]:
        """Return the labels that stand for a gap in a column of categories or texts."""
        if self._is_new and "NA" in column.labels and ("" in column.labels or is_among_codes(column, "NA")):
            self.decisions[column.name]["na_is_value"] = True
        kept = list(self.not_missing)
        if self.decisions[column.name].get("na_is_value") or self._known(column.name, "na_is_value"):
            kept.append("NA")
        return [*(marker for marker in MARKERS if marker not in kept), *self.missing]

    def _way(self, column: Column, field: str) -> Any:
        """Return the column's decimal mark, or whether its days come first."""
        if (way := self._settings.get(field)) is not None:
            return way
        if (way := self._known(column.name, field)) is not None:
            if _doubtful(column, field) is None:
                return _only_way(column, field) if _contradicts(column, field, way) else way
            kinds, kind = self._earlier["features"], self.decisions[column.name]["kind"]
            others = (self.all[name] for name in kinds if kinds[name] == kind)
            if any(_contradicts(other, field, self._known(other.name, field)) for other in others):
                raise self._ambiguous(column, field)  # This file is not written as the experiment's was.
            return way
        if (way := _only_way(column, field)) is None:
            if (label := _doubtful(column, field)) is None:
                return next(iter(_readings(column, field)))
            if field == "decimal" and len(self._marks) == 1:
                [way] = self._marks
            elif field == "decimal" and "," not in label and not self._has_semicolons:
                way = "."
            else:
                raise self._ambiguous(column, field)
        self.decisions[column.name][field] = way
        return way

    @cached_property
    def _marks(self) -> set[str]:
        """The decimal marks of the columns that leave no doubt, or else those of the experiment's."""
        own = {_only_way(column, "decimal") for column in self.all.values()} - {None}
        return own or {self._known(name, "decimal") for name in self.all} - {None}

    def _check_unit(self, column: Column, numbers: Floats) -> None:
        """Refuse a column in several currencies or units. An amount of money may lack its sign."""
        if not any(units := column.amounts[1]):
            return
        usual = column.known_unit or Counter(filter(None, units)).most_common(1)[0][0]
        may_be_bare = not self._is_new or is_currency(usual)
        is_bad = np.array([unit != usual and not (may_be_bare and not unit) for unit in units])
        if (is_bad := is_bad & (abs(numbers) > 0)).any():
            raise self._bad_cell(column, is_bad, f"but that column is in {usual}")
        self.decisions[column.name]["unit"] = usual

    def _bad_cell(self, column: Column, is_bad: NDArray[np.bool_], problem: str, fix: str = "") -> InputError:
        place = self.first_place(column, column.labels[int(is_bad.argmax())])
        other = f", or set `data.types: {{{column.name}: category}}`" if self._is_new else ""
        return InputError(
            f"{place}, {problem}. {fix}{'Or c' if fix else 'C'}orrect or empty the cell{other}."
        )

    def _ambiguous(self, column: Column, field: str) -> InputError:
        option = f"data.{field}" if self._is_new else f"--{field.replace('_', '-')}"
        return InputError(
            f"{self.first_place(column, str(_doubtful(column, field)))}, which can be read in two ways. "
            f"Set `{option}` to {_CHOICES[field]}."
        )


def is_among_codes(column: Column, marker: str) -> bool:
    """Return whether most other labels are spelt like the marker, as `EU` and `SA` are like `NA`."""
    others = list(compress(column.labels, column.has_value))
    shape = len(marker), marker.isupper(), marker.islower()
    alike = sum(
        label.isalpha() and (len(label), label.isupper(), label.islower()) == shape for label in others
    )
    return marker.isalpha() and alike >= max(1, len(others) / 2)


def _prevail(column: Column, values: Floats) -> bool:
    """Return whether a column holds these numbers or dates, with at most some remarks among them.

    Among codes of which only some are numbers, such as those of tickets, the numbers are whole, and the
    other cells vary and have digits too.
    """
    share, is_read = column.share_read(values), ~np.isnan(values)
    read, is_other = int(is_read.sum()), column.has_value & ~is_read
    if share >= _MOSTLY or read >= max(6, 4 * is_other.sum()):
        return True
    if read <= 20 or share <= 0.25:
        return False
    codes = sum(bool(re.search(r"\d", label)) for label in compress(column.labels, is_other))
    has_fractions = np.count_nonzero(np.modf(values[is_read])[0]) > read / 2
    return bool(has_fractions or (share > 0.5 and read >= 4 * codes))


def _readings(column: Column, field: str) -> Mapping[Any, Floats]:
    return column.numbers if field == "decimal" else column.dates


def _only_way(column: Column, field: str) -> Any:
    """Return the way under which more of a column's cells can be read, or None."""
    readings = _readings(column, field)
    shares = {way: column.share_read(values) for way, values in readings.items()}
    best = max(shares, key=lambda way: shares[way])
    is_clear = len(set(shares.values())) > 1 and (field == "day_first" or _prevail(column, readings[best]))
    return best if is_clear else None


def _doubtful(column: Column, field: str) -> str | None:
    """Return a label that has another value each way, if there is one."""
    first, second = _readings(column, field).values()
    differs = ~np.isnan(first) & ~np.isnan(second) & (first != second)
    return column.labels[int(differs.argmax())] if differs.any() else None


def _contradicts(column: Column, field: str, way: Any) -> bool:
    if way is None or (field == "day_first" and not column.looks_like_dates()):
        return False
    return _only_way(column, field) not in (None, way)

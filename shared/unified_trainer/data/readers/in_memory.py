"""The records of a Python object: a sequence, a `datasets.Dataset` or a pandas frame."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized, ValuesView
from pathlib import Path
from typing import Any

from unified_trainer.data.readers.base import memory_path
from unified_trainer.data.readers.records import DATASETS, Record
from unified_trainer.data.readers.whole import whole_record
from unified_trainer.utils.errors import InputError, quoted
from unified_trainer.utils.trees import describe, is_instance_of

_FRAME_ROWS_AT_A_TIME = 1024


def items_in(data: Any, name: str) -> Iterator[Any]:
    """Return the records or texts of `data` in their order. `name` is the argument that gave it.

    Whatever can be read only once, or has no order or no known end, is refused.
    """
    if is_instance_of(data, "datasets", "Dataset"):
        return _dataset_items(data, name)
    if is_instance_of(data, "pandas", "DataFrame"):
        return _frame_items(data, name)
    if problem := _problem_with(data, name):
        raise InputError(f"`{name}` {problem}")
    return iter(data) if isinstance(data, Iterable) else (data[index] for index in range(len(data)))


def records_in(data: Any, name: str, fields: Sequence[str]) -> Iterator[Record]:
    """Yield the items as whole records, with lists for arrays. A text is the first of `fields`."""
    for row, item in enumerate(items_in(data, name), 1):
        yield whole_record(_without_arrays(item), fields, memory_path(name), row)


def _without_arrays(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _without_arrays(item) for key, item in value.items()}
    return list(map(_without_arrays, value)) if isinstance(value, list | tuple) else value


def as_plain_value(value: Any) -> Any:
    """Return what JSON can hold of an array, a tensor, a mapping or a date, or raise `TypeError`."""
    if isinstance(value, Mapping):
        return dict(value)
    if (pandas := sys.modules.get("pandas")) and (value is pandas.NA or value is pandas.NaT):
        return None
    for method in ("tolist", "isoformat"):
        if callable(convert := getattr(value, method, None)):
            return convert()
    raise TypeError(f"it holds {describe(value)}")


def _problem_with(data: Any, name: str) -> str | None:
    """Say why `data` is no sequence of records, and what to give instead."""
    if is_instance_of(data, "datasets", "DatasetDict") or is_instance_of(
        data, "datasets", "IterableDatasetDict"
    ):
        return f"has the splits {quoted(data)}. Give one, as in `{name}=data[{next(iter(data), 'train')!r}]`."
    if is_instance_of(data, "datasets", "IterableDataset"):
        fix = "Give `list(data.take(N))`, or name it in the config as a source with `streaming: true`."
        return f"is a stream, which has no known end. {fix}"
    if isinstance(data, str | bytes | bytearray):
        is_name = isinstance(data, str) and re.fullmatch(r"[^\n]{1,200}", data)
        return f"is one text{', and no file of that name exists' if is_name else ''}. Give a list of texts."
    if isinstance(data, Mapping):
        return f"is {describe(data)}. Give a list that has a mapping for each record."
    if isinstance(data, set | frozenset):
        return "is a set, whose order differs from process to process. Give `sorted(...)` of it."
    is_sequence = isinstance(data, Sized) and (hasattr(data, "__getitem__") or isinstance(data, ValuesView))
    if not is_sequence and isinstance(data, Iterable):
        return f"is {describe(data)}, which may not give the same records twice. Give `list(...)` of it."
    if not is_sequence or hasattr(data, "columns"):  # Other libraries' tables iterate over their columns.
        fix = "Give a list of records or of texts, a `datasets.Dataset` or a pandas frame."
        return f"is {describe(data)}. {fix}"
    return None


def _dataset_items(data: Any, name: str) -> Iterator[Any]:
    """Return the rows with the columns that the format shows. Only a transform changes their values."""
    form = data.format
    if form["type"] == "custom":
        return iter(data)
    columns = data.column_names if form["output_all_columns"] else form["columns"]
    rows = DATASETS.load(f"`{name}`").dataset_rows(data, Path(name), lambda _: list(columns))
    return (row for row, _ in rows)


def _frame_items(frame: Any, name: str) -> Iterator[dict[str, Any]]:
    """Yield the rows by position, without the index, and with None for a missing value."""
    if not frame.columns.is_unique:
        repeated = frame.columns[frame.columns.duplicated()].unique()
        raise InputError(f"`{name}` has several columns named {quoted(repeated)}. Rename all but one.")
    for start in range(0, len(frame), _FRAME_ROWS_AT_A_TIME):
        rows = frame.iloc[start : start + _FRAME_ROWS_AT_A_TIME].astype(object)
        yield from rows.where(rows.notna(), None).to_dict("records")

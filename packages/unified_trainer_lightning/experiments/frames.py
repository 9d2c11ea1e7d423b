"""Reads a pandas frame as the table that a file of it would hold."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from unified_trainer.data.readers.base import normalize_name
from unified_trainer.data.readers.table import Table, named_columns
from unified_trainer.utils.errors import InputError

_SOURCE = "The frame"


def table_from_frame(frame: pd.DataFrame, needed: Mapping[str, str], optional: Iterable[str] = ()) -> Table:
    """Copy a frame's columns. A level of its index is among them only if it is asked for by name."""
    if not isinstance(frame, pd.DataFrame):
        raise InputError(f"The table is a {type(frame).__name__}. Give a pandas DataFrame.")
    if not len(frame):
        raise InputError(f"{_SOURCE} has no rows. Give one that has some.")
    fields = list(dict.fromkeys([*needed, *optional]))
    header = [_name(key) for key in frame.columns]
    series = [column for _, column in frame.items()]
    absent = set(map(normalize_name, fields)) - set(map(normalize_name, header))
    for level, key in enumerate(frame.index.names):
        if normalize_name(_name(key)) in absent:
            header.append(_name(key))
            series.append(pd.Series(frame.index.get_level_values(level)))
    series = [item.dt.start_time if isinstance(item.dtype, pd.PeriodDtype) else item for item in series]
    cells = [column.astype(object).where(column.notna(), None).tolist() for column in series]
    columns = named_columns(_SOURCE, header, cells, needed, fields)
    nominal = {id(values) for values, column in zip(cells, series, strict=True) if _is_nominal(column.dtype)}
    categorical = {name for name, values in columns.items() if id(values) in nominal}

    def locate(row: int) -> str:
        return f"{_SOURCE}, at index {frame.index[row : row + 1].tolist()[0]}"

    return Table(_SOURCE, columns, len(frame), locate, "frame", categorical=categorical)


def _name(key: Any) -> str:
    """Spell a column's key. The levels of `("mass", "mean")` give `mass_mean`."""
    if isinstance(key, tuple):
        return "_".join(filter(None, map(_name, key)))
    return "" if key is None else str(key)


def _is_nominal(dtype: Any) -> bool:
    return isinstance(dtype, pd.CategoricalDtype) and not dtype.ordered

"""Opens a file or a frame as a table, notes how it was read, and reads new rows in the same way."""

from collections import deque
from collections.abc import Iterable, Mapping
from itertools import compress
from pathlib import Path
from typing import Any

import pandas as pd

from unified_trainer.data.readers.base import normalize_name
from unified_trainer.data.readers.table import Table, named_columns, read_table, table_format
from unified_trainer.schema.types import as_user_path
from unified_trainer.utils.encoding import DecodedFile
from unified_trainer.utils.errors import InputError
from unified_trainer_lightning.experiments import log
from unified_trainer_lightning.experiments.columns import Columns
from unified_trainer_lightning.experiments.sections import DataConfig

_SETTINGS = ("decimal", "day_first", "missing", "not_missing", "encoding", "sheet")

_FRAME = "The frame"


def read_columns(config: DataConfig, frame: pd.DataFrame | None) -> tuple[Columns, dict[str, Any]]:
    """Return the columns of the frame, or else of `config.path`, and the settings that they were read by."""
    settings = {name: getattr(config, name) for name in _SETTINGS}
    if frame is not None:
        if config.path is None:
            config.refuse_unused(["encoding", "sheet"], "`data.path`")
        else:
            log.info("The frame takes the place of `data.path`, %s, which is not read.", config.path)
        table = _table_from_frame(frame, config.roles())
        settings["encoding"] = None
    elif config.path is None:
        raise config.refuse("path", "is missing. Set it, or give `run_experiment` a frame as `table`.")
    else:
        path = as_user_path(Path(config.path))
        table = read_table(path, config.roles(), encoding=config.encoding, sheet=config.sheet)
        if config.encoding:
            settings["is_also_utf8"] = _is_utf8(path)
    return Columns(table, settings), settings | {"sheet": table.sheet}


def read_new_rows(
    record: Mapping[str, Any], data: Path | pd.DataFrame, options: Mapping[str, Any]
) -> pd.DataFrame:
    """Return rows as the models of the experiment `record` expect them. The user's `options` come first."""
    config, kinds = record["config"]["data"], dict(record["features"])
    earlier = record.get("reading") or {name: config.get(name) for name in _SETTINGS}
    optional = [name for name in (config["id"], *config["groups"], *record["columns"]) if name]
    needed = dict.fromkeys(kinds, "the experiment")
    encoding, sheet = options["encoding"], options["sheet"]
    if isinstance(data, Path):
        encoding = encoding or _earlier_encoding(data, earlier)
        sheets = {"sheet": sheet, "usual_sheet": earlier["sheet"]}
        table = read_table(data, needed, optional=optional, encoding=encoding, option="--", **sheets)
    elif encoding or sheet:
        raise InputError(f"`{'encoding' if encoding else 'sheet'}` has no effect on a frame. Remove it.")
    else:
        table = _table_from_frame(data, needed, optional)
    if table.sheet:
        log.info("The rows are those of the sheet `%s`.", table.sheet)
    columns = Columns(table, options, {**earlier, "features": record["features"]})
    if config["datamodule"]:  # It may read any column.
        decisions = earlier.get("columns", {})
        kinds |= {name: decisions[name]["kind"] for name in record["columns"] if name in decisions}
    values = {
        name: columns.values(name, kinds[name]) if name in kinds else column.texts()
        for name, column in columns.all.items()
    }
    return pd.DataFrame({name: pd.Series(cells, dtype=cells.dtype) for name, cells in values.items()})


def _earlier_encoding(path: Path, earlier: Mapping[str, Any]) -> str | None:
    """Return the encoding that the experiment was given, unless this file is plainly in another."""
    is_text = path.is_file() and table_format(path) not in ("xlsx", "parquet", None)
    if not (is_text and earlier["encoding"]):
        return None
    if earlier.get("is_also_utf8") or not _is_utf8(path):
        return earlier["encoding"]
    log.info("%s is UTF-8, while the experiment's table was %s.", path, earlier["encoding"])
    return None


def _is_utf8(path: Path) -> bool:
    try:
        deque(DecodedFile(path, encoding="utf-8", fix=""), maxlen=0)
    except InputError:
        return False
    return True


def _table_from_frame(frame: pd.DataFrame, needed: Mapping[str, str], optional: Iterable[str] = ()) -> Table:
    """Return the table that a file of the frame would hold. A level of its index counts only if named."""
    if not isinstance(frame, pd.DataFrame):
        raise InputError(f"The table is a {type(frame).__name__}. Give a pandas DataFrame.")
    if not len(frame):
        raise InputError(f"{_FRAME} has no rows. Give one that has some.")
    fields = list(dict.fromkeys([*needed, *optional]))
    header = [_column_name(key) for key in frame.columns]
    series = [column for _, column in frame.items()]
    absent = set(map(normalize_name, fields)) - set(map(normalize_name, header))
    for level, key in enumerate(frame.index.names):
        if normalize_name(_column_name(key)) in absent:
            header.append(_column_name(key))
            series.append(pd.Series(frame.index.get_level_values(level)))
    series = [item.dt.start_time if isinstance(item.dtype, pd.PeriodDtype) else item for item in series]
    cells = [column.astype(object).where(column.notna(), None).tolist() for column in series]
    columns = named_columns(_FRAME, header, cells, needed, fields)
    is_nominal = [column.dtype.name == "category" and not column.cat.ordered for column in series]
    nominal = set(map(id, compress(cells, is_nominal)))
    categorical = {name for name, values in columns.items() if id(values) in nominal}

    def locate(row: int) -> str:
        return f"{_FRAME}, at index {frame.index[row : row + 1].tolist()[0]}"

    return Table(_FRAME, columns, len(frame), locate, "frame", categorical=categorical)


def _column_name(key: Any) -> str:
    """Spell a column's key. The levels of `("mass", "mean")` give `mass_mean`."""
    if isinstance(key, tuple):
        return "_".join(filter(None, map(_column_name, key)))
    return "" if key is None else str(key)

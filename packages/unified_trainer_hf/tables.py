"""Reads Parquet files, `save_to_disk` folders and data sets of the Hub, as `DatasetsPlugin` describes."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from unified_trainer.config.data import SourceConfig
from unified_trainer.data.readers.files import is_saved_dataset
from unified_trainer.data.readers.records import PickColumns, Row
from unified_trainer.utils.errors import InputError, first_line, quoted

_ROWS_AT_A_TIME = 256


def parquet_rows(path: Path, wanted: PickColumns) -> Iterator[tuple[Row, float]]:
    with explain_read_errors(path), pq.ParquetFile(path) as file:
        done = 0
        for batch in file.iter_batches(_ROWS_AT_A_TIME, columns=wanted(file.schema_arrow.names)):
            done += len(batch)
            yield from ((row, done / file.metadata.num_rows) for row in _to_rows(batch))


def validation_split(names: Sequence[str]) -> str:
    """Return the split whose name starts with `val`, or else with `test`."""
    for start in ("val", "test"):
        if found := [name for name in names if name.lower().startswith(start)]:
            break
    if len(found) != 1:
        raise InputError(
            f"Among the splits {quoted(names)}, no single one is for validation. Name the split."
        )
    return found[0]


def open_dataset(source: SourceConfig, role: str) -> Any:
    import datasets

    path, subset, split = source.path, source.subset, source.split
    with explain_read_errors(path):
        if is_saved_dataset(path):
            if subset or source.revision:
                raise InputError(f"{path} was written by `save_to_disk`, and has no `subset` or `revision`.")
            data = datasets.load_from_disk(str(path))
        else:
            name = str(path.resolve()) if path.exists() else path.as_posix()
            options: dict[str, Any] = {"revision": source.revision}
            if datasets.load_dataset_builder(name, subset, **options).name == "csv":  # Or `007` would be 7.
                first_split, *_ = datasets.load_dataset(name, subset, streaming=True, **options).values()
                texts = dict.fromkeys(next(iter(first_split)), datasets.Value("string"))
                options |= {"features": datasets.Features(texts), "na_filter": False}
            data = datasets.load_dataset(name, subset, split=split, streaming=source.streaming, **options)
            split = None
    if isinstance(data, Mapping):
        split = split or ("train" if role == "train" else validation_split(list(data)))
        if split not in data:
            raise InputError(f"{path} has no split `{split}`, only {quoted(data)}. Name one in `split`.")
        data = data[split]
    elif split:
        raise InputError(f"{path} has no splits. Remove `split`.")
    return data.to_iterable_dataset() if source.streaming and isinstance(data, datasets.Dataset) else data


def dataset_files(data: Any) -> list[Path]:
    return [Path(file["filename"]) for file in data.cache_files]


def dataset_rows(data: Any, path: Path, wanted: PickColumns) -> Iterator[tuple[Row, float]]:
    with explain_read_errors(path):
        batches = data.select_columns(wanted(data.column_names)).with_format("arrow").iter(_ROWS_AT_A_TIME)
        for done, row in enumerate(itertools.chain.from_iterable(map(_to_rows, batches)), 1):
            yield row, done / len(data)


def stream_rows(data: Any, path: Path, state: Any) -> tuple[Iterator[Row], Callable[[], Any]]:
    data = data.with_format(None)  # A copy, which has a separate state
    if state is not None:
        data.load_state_dict(state)

    def rows() -> Iterator[Row]:
        with explain_read_errors(path):
            yield from map(_without_nulls, data)

    return rows(), data.state_dict


def _to_rows(batch: Any) -> list[Row]:
    """Return the rows of an Arrow table as the JSON that they were made from."""
    rows = list(map(_without_nulls, batch.to_pylist()))
    for column in batch.schema:
        if "arrow.json" in str(column.type):
            for row in rows:
                row[column.name] = _parse_json_values(row[column.name], column.type)
    return rows


def _parse_json_values(value: Any, kind: Any) -> Any:
    """Parse the values of the type JSON, which `datasets` uses for those of mixed form, such as messages."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if pa.types.is_struct(kind):
        return {key: _parse_json_values(item, kind.field(key).type) for key, item in value.items()}
    if hasattr(kind, "value_type"):
        return [_parse_json_values(item, kind.value_type) for item in value]
    return value


def _without_nulls(value: Any, depth: int = 0) -> Any:
    """Remove the nulls in nested objects. Arrow gives each object the keys of all others in its column."""
    if isinstance(value, dict):
        items = value.items()
        return {key: _without_nulls(item, depth + 1) for key, item in items if item is not None or not depth}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item, depth + 1) for item in value]
    return value


@contextmanager
def explain_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # `datasets` has many kinds, from the network, the Hub and Arrow.
        reason = first_line(error.__cause__ if isinstance(error.__cause__, pa.ArrowException) else error)
        fix = "It is no local path; check the name and the network."
        if path.exists():
            fix = "Check that it is whole."
        raise InputError(f"{path} cannot be read: {reason}. {fix}") from error

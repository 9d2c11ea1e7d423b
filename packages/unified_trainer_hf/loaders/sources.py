"""Opens data sets, picks a split, and reads its rows in the order of a pass."""

import itertools
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from unified_trainer.data.layouts import CHAT_SIDE
from unified_trainer.data.order import shuffled_rows
from unified_trainer.data.readers.records import read_records
from unified_trainer.utils.errors import InputError, listed
from unified_trainer.utils.seeds import derive_seed
from unified_trainer.utils.trees import describe
from unified_trainer_hf.loaders.arguments import local_or_hub
from unified_trainer_hf.tables import validation_split

Load = Callable[[str, str, bool], Any]
AUTO, SOURCE, TOKENS = "__auto__", "dataset_name", "token_ids"
SIDE_COLUMNS = (SOURCE, "labels", *CHAT_SIDE)
"""What is read beside the content: its source, and a conversation's system prompt and tools."""
SHUFFLE_BUFFER = 1000
"""Rows of a stream. Saved states depend on it."""
_AT_A_TIME = 256


@dataclass(frozen=True)
class FileRows:
    """A stream that can be read again."""

    path: Path
    fields: Sequence[str]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for record in read_records(self.path, self.fields[:1], side_fields=self.fields[1:]):
            if self.fields[0] not in record.values:
                raise InputError(
                    f"{record.place} has no `{self.fields[0]}`, only {listed(record.keys)}. Name the column "
                    "in `content_field`."
                )
            yield record.values


def is_saved(path: str | Path) -> bool:
    return any((Path(path) / name).is_file() for name in ("state.json", "dataset_dict.json"))


def load_from_disk_fn(dataset_path: str, content_field: str, keep_in_memory: bool = False) -> Any:
    """Open a folder that `save_to_disk` wrote."""
    if not Path(dataset_path).exists():
        raise FileNotFoundError(f"{dataset_path} does not exist. Check the path; it starts at {Path.cwd()}.")
    if not is_saved(dataset_path):
        raise InputError(
            f"{dataset_path} is no folder that `save_to_disk` wrote. For files, set `load_dataset_fn` to "
            "`load_streaming_fn`."
        )
    import datasets

    return _opened(datasets.load_from_disk, dataset_path, keep_in_memory=keep_in_memory)


def load_streaming_fn(dataset_path: str, content_field: str, keep_in_memory: bool = False) -> Any:
    """Stream one column of a file, a folder or a data set on the Hub, with the columns that go with it."""
    fields = list(dict.fromkeys((content_field, *SIDE_COLUMNS)))
    if Path(local_or_hub("dataset_path", dataset_path)).is_file():
        return FileRows(Path(dataset_path), fields)
    import datasets

    def narrowed(split: Any) -> Any:
        if content_field in (split.column_names or ()):
            split = split.select_columns([name for name in fields if name in split.column_names])
        return split.to_iterable_dataset() if isinstance(split, datasets.Dataset) else split

    if is_saved(dataset_path):
        data = load_from_disk_fn(dataset_path, content_field, keep_in_memory)
    else:
        data = _opened(datasets.load_dataset, dataset_path, streaming=True)
    if not isinstance(data, Mapping):
        return narrowed(data)
    return datasets.IterableDatasetDict({name: narrowed(split) for name, split in data.items()})


def _opened(load: Callable[..., Any], path: str, **options: Any) -> Any:
    try:
        return load(str(path), **options)
    except Exception as error:  # `datasets` has many kinds, from the network, the Hub and Arrow.
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(f"{path} cannot be read: {reason}. Check its name, and that it is whole.") from error


def find_load_function(given: Any) -> Load:
    """From a callable, a short name or a dotted path."""
    if callable(given):
        return given
    if given in ("disk", "load_from_disk", "load_from_disk_fn"):
        return load_from_disk_fn
    if given in ("streaming", "load_streaming", "load_streaming_fn"):
        return load_streaming_fn
    try:
        found = pkgutil.resolve_name(given) if isinstance(given, str) and "." in given else None
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"`load_dataset_fn` is {given!r}, which cannot be imported: {error}.") from error
    if not callable(found):
        raise InputError(
            f"`load_dataset_fn` is {given!r}. Give `disk`, `streaming`, a function or its dotted path."
        )
    return found


def open_split(data: Any, name: str, content_field: str, load: Any, keep_in_memory: bool = False) -> Any:
    """Data that has no splits is taken whole."""
    if isinstance(data, str | Path):
        data = find_load_function(load)(str(data), content_field, keep_in_memory)
    if not isinstance(data, Mapping) or (name not in data and (content_field in data or TOKENS in data)):
        return data
    name = validation_split(list(data)) if name == AUTO else name
    if name not in data:
        raise InputError(f"The data has no split `{name}`, only {listed(data)}. Name one of these.")
    return data[name]


def as_rows(data: Any, fields: Sequence[str], side_fields: Sequence[str]) -> Any:
    """Something to index or to iterate, from that or from a mapping of columns."""
    if _is(data, "Dataset") and data.format["type"] != "custom":
        wanted = [name for name in dict.fromkeys((*fields, *side_fields)) if name in data.column_names]
        # If the content is missing, the message about it lists all columns.
        return data.with_format(None).select_columns(
            wanted if set(wanted) & set(fields) else data.column_names
        )
    if isinstance(data, Mapping) and any(name in data for name in fields):
        if len({len(column) for column in data.values()}) > 1:
            raise InputError(f"The columns {listed(data)} differ in length. Give each a value for each row.")
        return list(_rows_in(data))
    if isinstance(data, Mapping | str | Path) or not (isinstance(data, Iterable) or row_count(data)):
        raise InputError(f"The data is {describe(data)}. Give one split, a list of rows or a stream.")
    return data


def row_count(data: Any) -> int | None:
    """None for a stream."""
    indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    streams = any(kind.__name__ == "IterableDataset" for kind in type(data).__mro__)
    return len(data) if indexed and not streams else None


def rows_of(data: Any, seed: int | None, epoch: int = 0, start: int = 0) -> Iterator[tuple[int, Any]]:
    """One pass from its `start`-th row on, each row with its index. Without a seed, in the stored order."""
    if (count := row_count(data)) is None:
        # Unlike `__iter__`, `iter` does not share the stream out among a DataLoader's workers.
        if _is(data, "IterableDataset"):
            data = itertools.chain.from_iterable(map(_rows_in, data.iter(_AT_A_TIME)))
        rows = enumerate(data) if seed is None else _mixed(enumerate(data), seed, epoch)
        yield from itertools.islice(rows, start, None)
        return
    for first in range(start, count, _AT_A_TIME):
        places = np.arange(first, min(first + _AT_A_TIME, count))
        indices = (places if seed is None else shuffled_rows(places, count, seed, epoch)).tolist()
        chunk = _rows_in(data[indices]) if _is(data, "Dataset") else (data[index] for index in indices)
        yield from zip(indices, chunk, strict=True)


def _mixed(rows: Iterable[tuple[int, Any]], seed: int, epoch: int) -> Iterator[tuple[int, Any]]:
    """The draws follow from the rows' indices, so reading a pass again restores the buffer."""
    waiting: list[tuple[int, Any]] = []
    for row in rows:
        if len(waiting) < SHUFFLE_BUFFER:
            waiting.append(row)
        else:
            slot = derive_seed(seed, "stream", epoch, row[0]) % SHUFFLE_BUFFER
            yield waiting[slot]
            waiting[slot] = row
    yield from (waiting[slot] for slot in shuffled_rows(np.arange(len(waiting)), len(waiting), seed, epoch))


def _rows_in(columns: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    return (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))


def _is(data: Any, kind: str) -> bool:
    return "datasets" in sys.modules and isinstance(data, getattr(sys.modules["datasets"], kind))

"""Opens data sets, picks a split, and reads its rows in the order of an epoch."""

import itertools
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unified_trainer.data.layouts import CHAT_SIDE
from unified_trainer.data.order import epoch_chunks, shuffle_stream
from unified_trainer.data.readers.files import is_saved_dataset
from unified_trainer.data.readers.records import read_records
from unified_trainer.utils.errors import InputError, quoted
from unified_trainer.utils.trees import describe, is_instance_of
from unified_trainer_hf.loaders.arguments import TOKENS, check_local_or_hub
from unified_trainer_hf.tables import explain_read_errors, validation_split

LoadDataset = Callable[[str, str, bool], Any]
AUTO = "__auto__"
SOURCE = "dataset_name"
SIDE_COLUMNS = (SOURCE, "labels", *CHAT_SIDE)
"""The columns that are read beside the content: its source, its labels, its system prompt and its tools."""
SHUFFLE_BUFFER = 1000
"""The number of rows through which a stream is shuffled. Saved states depend on it."""


@dataclass(frozen=True)
class FileRows:
    """The records of a file, as a stream that can be read again."""

    path: Path
    fields: Sequence[str]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for record in read_records(self.path, self.fields[:1], side_fields=self.fields[1:]):
            if self.fields[0] not in record.values:
                problem = f"{record.location} has no `{self.fields[0]}`, only {quoted(record.keys)}"
                raise InputError(f"{problem}. Name the column in `content_field`.")
            yield record.values


def load_from_disk_fn(dataset_path: str, content_field: str, keep_in_memory: bool = False) -> Any:
    """Open a folder that `save_to_disk` wrote."""
    if not Path(dataset_path).exists():
        raise FileNotFoundError(f"{dataset_path} does not exist. Check the path; it starts at {Path.cwd()}.")
    if not is_saved_dataset(Path(dataset_path)):
        fix = "For files, set `load_dataset_fn` to `load_streaming_fn`."
        raise InputError(f"{dataset_path} is no folder that `save_to_disk` wrote. {fix}")
    import datasets

    with explain_read_errors(Path(dataset_path)):
        return datasets.load_from_disk(str(dataset_path), keep_in_memory=keep_in_memory)


def load_streaming_fn(dataset_path: str, content_field: str, keep_in_memory: bool = False) -> Any:
    """Stream one column of a file, a folder or a data set on the Hub, with the columns that go with it."""
    fields = list(dict.fromkeys((content_field, *SIDE_COLUMNS)))
    if Path(check_local_or_hub("dataset_path", dataset_path)).is_file():
        return FileRows(Path(dataset_path), fields)
    import datasets

    def select_columns(split: Any) -> Any:
        if content_field in (split.column_names or ()):
            split = split.select_columns([name for name in fields if name in split.column_names])
        return split.to_iterable_dataset() if isinstance(split, datasets.Dataset) else split

    if is_saved_dataset(Path(dataset_path)):
        data = load_from_disk_fn(dataset_path, content_field, keep_in_memory)
    else:
        with explain_read_errors(Path(dataset_path)):
            data = datasets.load_dataset(str(dataset_path), streaming=True)
    if not isinstance(data, Mapping):
        return select_columns(data)
    return datasets.IterableDatasetDict({name: select_columns(split) for name, split in data.items()})


def find_load_function(given: Any) -> LoadDataset:
    """Return the function that a callable, a short name or a dotted path stands for."""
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


def open_split(data: Any, name: str, content_field: str, load: Any = "disk", in_memory: bool = False) -> Any:
    """Return the split `name` of a path or a mapping, or all of any data that has no splits."""
    if isinstance(data, str | Path):
        data = find_load_function(load)(str(data), content_field, in_memory)
    if not isinstance(data, Mapping) or (name not in data and (content_field in data or TOKENS in data)):
        return data
    name = validation_split(list(data)) if name == AUTO else name
    if name not in data:
        raise InputError(f"The data has no split `{name}`, only {quoted(data)}. Name one of these.")
    return data[name]


def as_rows(data: Any, fields: Sequence[str], side_fields: Sequence[str]) -> Any:
    """Return rows to index or to iterate, with only the wanted columns if they are a `Dataset`."""
    if is_instance_of(data, "datasets", "Dataset") and data.format["type"] != "custom":
        wanted = [name for name in dict.fromkeys((*fields, *side_fields)) if name in data.column_names]
        if not set(wanted) & set(fields):  # The message about the missing content will list all columns.
            wanted = data.column_names
        return data.with_format(None).select_columns(wanted)
    if isinstance(data, Mapping) and any(name in data for name in fields):
        if len({len(column) for column in data.values()}) > 1:
            raise InputError(f"The columns {quoted(data)} differ in length. Give each a value for each row.")
        return list(_rows_in(data))
    if isinstance(data, Mapping | str | Path) or not (isinstance(data, Iterable) or row_count(data)):
        raise InputError(f"The data is {describe(data)}. Give one split, a list of rows or a stream.")
    return data


def row_count(data: Any) -> int | None:
    """Return the number of rows, or None for a stream."""
    indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    streams = any(kind.__name__ == "IterableDataset" for kind in type(data).__mro__)
    return len(data) if indexed and not streams else None


def read_epoch(data: Any, seed: int | None, epoch: int = 0, start: int = 0) -> Iterator[tuple[int, Any]]:
    """Yield an epoch's rows from the `start`-th on, each with its index. Without a seed they are in order."""
    if (count := row_count(data)) is not None:
        is_table = is_instance_of(data, "datasets", "Dataset")
        for indices in epoch_chunks(count, seed, epoch, start):
            chunk = _rows_in(data[indices]) if is_table else (data[index] for index in indices)
            yield from zip(indices, chunk, strict=True)
        return
    if is_instance_of(
        data, "datasets", "IterableDataset"
    ):  # Unlike `__iter__`, `iter` gives each DataLoader worker all.
        data = itertools.chain.from_iterable(map(_rows_in, data.iter(256)))
    rows = enumerate(data) if seed is None else shuffle_stream(enumerate(data), SHUFFLE_BUFFER, seed, epoch)
    yield from itertools.islice(rows, start, None)


def _rows_in(columns: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    return (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))

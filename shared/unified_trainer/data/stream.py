"""The rows of a source that can only be read from front to back."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from unified_trainer.config.data import SourceConfig
from unified_trainer.data.checks import check_few_are_dropped
from unified_trainer.data.findings import Findings
from unified_trainer.data.order import shuffled_rows
from unified_trainer.data.packing.bins import Segment
from unified_trainer.data.packing.packed import build_rows
from unified_trainer.data.packing.windows import Counts, TokenRows
from unified_trainer.data.readers.files import file_kind, is_dataset
from unified_trainer.data.readers.records import Record, make_record, open_dataset, read_records
from unified_trainer.data.reading import SourceReader
from unified_trainer.data.store import TokenStore
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.seeds import derive_seed

StreamState = dict[str, Any]
"""The `epoch`, its `buffer`, where the buffer's `records` and `documents` start, and its rows `taken`."""
START: StreamState = {"epoch": 0, "buffer": 0, "records": None, "documents": 0, "taken": 0}

RecordStream = tuple[Iterator[Record], Callable[[], Any]]
"""Records, and a function that returns the position after the last that was read."""


class Stream:
    """Packs and shuffles one buffer of records at a time. A resume reads its buffer again."""

    def __init__(self, reader: SourceReader, source: SourceConfig) -> None:
        self._reader = reader
        self._source = source
        self._open_records = _record_opener(reader, source)
        self.first, self.first_store, _ = next(self._buffers(START))
        """The first buffer, which stands for all of the source in estimates."""
        self.isolated = reader.config.packing and reader.config.isolate_documents
        self.identity = f"a stream that starts with {self.first.identity}"

    def rows(
        self, state: StreamState, on_buffer: Callable[[Counts], None] | None = None
    ) -> Iterator[tuple[list[Segment], StreamState]]:
        """Yield rows for ever, each with the state after it."""
        for rows, _, start in self._buffers(state):
            if on_buffer and not start["taken"]:
                on_buffer(rows.counts)
            seed = derive_seed(self._reader.seed, "buffer", start["buffer"])
            order = shuffled_rows(np.arange(start["taken"], len(rows)), len(rows), seed, start["epoch"])
            for taken, segments in enumerate(rows.segments(order), start["taken"] + 1):
                yield segments, start | {"taken": taken}

    def _buffers(self, state: StreamState) -> Iterator[tuple[TokenRows, TokenStore, StreamState]]:
        """Yield each buffer that has rows, with the state at its start. It counts what empty ones dropped."""
        unreported = Counter[str]()
        total = Counts()
        while True:
            records, tell = self._open_records(state["records"])
            is_empty = not state["buffer"]
            while buffer := list(itertools.islice(records, self._source.buffer_size)):
                documents = self._reader.document_tokenizer(self._source)
                documents.next_number = state["documents"]
                store = TokenStore.in_memory(buffer, documents)
                self._reader.check_ids(store)
                rows = build_rows(store, self._reader.config, None)
                total += rows.counts
                check_few_are_dropped(self._source.path, total, self._reader.config)
                unreported += rows.counts.dropped
                if len(rows):
                    rows.counts.dropped.update(unreported - rows.counts.dropped)
                    unreported = Counter()
                    is_empty = False
                    yield rows, store, state
                following = {"records": tell(), "documents": documents.next_number, "taken": 0}
                state = state | following | {"buffer": state["buffer"] + 1}
            if is_empty:
                hint = "`unified-trainer data` without `streaming` says why."
                raise InputError(f"{self._source.path} has nothing to train on. {hint}")
            state = START | {"epoch": state["epoch"] + 1}


def _record_opener(reader: SourceReader, source: SourceConfig) -> Callable[[Any], RecordStream]:
    """Return a function that opens a source's records at a position, or with None at their start."""
    layouts = reader.document_tokenizer(source).layouts
    encoding = reader.config.encoding
    if is_dataset(source):
        tables, data = open_dataset(source, "train")
        wanted = (*layouts.fields, *layouts.side_fields)

        def open_rows(start: Any) -> RecordStream:
            rows, tell = tables.stream_rows(data, source.path, start)
            return (make_record(row, wanted, source.path, line) for line, row in enumerate(rows, 1)), tell

        return open_rows
    files, _ = reader.list_files(source, "train", Findings())
    if plain := [file for file in files if file_kind(file, encoding) in ("text", "tokens")]:
        raise InputError(
            f"`streaming` is for records, but {plain[0]} has none. Remove it: this file is mapped."
        )

    def open_files(start: Any) -> RecordStream:
        file_index, done = start or (0, 0)

        def records() -> Iterator[Record]:
            nonlocal file_index, done
            for file in files[file_index:]:
                found = read_records(file, layouts.fields, encoding, side_fields=layouts.side_fields)
                for record in itertools.islice(found, done, None):
                    done += 1
                    yield record
                file_index += 1
                done = 0

        return records(), lambda: [file_index, done]

    return open_files

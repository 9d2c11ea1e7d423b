"""The rows of a source that can only be read from front to back."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from unified_trainer.config.data import SourceConfig
from unified_trainer.data.order import shuffled_rows
from unified_trainer.data.packing.bins import Segment
from unified_trainer.data.packing.packed import check_few_are_dropped, lay_out
from unified_trainer.data.packing.windows import Counts, TokenRows
from unified_trainer.data.readers.records import Record
from unified_trainer.data.reading import Reader
from unified_trainer.data.store import TokenStore
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.seeds import derive_seed

State = dict[str, Any]
"""`epoch`; the number of the `buffer` in it, and where its `records` and its `documents` start; its rows
`taken`."""

START: State = {"epoch": 0, "buffer": 0, "records": None, "documents": 0, "taken": 0}


class Stream:
    """It packs and shuffles one buffer of records at a time.

    A resume reads that buffer again, so none is lost.
    """

    def __init__(self, reader: Reader, source: SourceConfig) -> None:
        self._reader, self._source = reader, source
        self._open = reader.stream(source)
        self.first, self.first_store, _ = next(self._buffers(START))
        """The first buffer, which stands for the whole in estimates."""
        self.isolated = reader.config.packing and reader.config.isolate_documents
        self.identity = f"a stream that starts with {self.first.identity}"

    def rows(
        self, state: State, on_buffer: Callable[[Counts], None] | None = None
    ) -> Iterator[tuple[list[Segment], State]]:
        """For ever, each with the state after it."""
        for rows, _, start in self._buffers(state):
            if on_buffer and not start["taken"]:
                on_buffer(rows.counts)
            seed = derive_seed(self._reader.seed, "buffer", start["buffer"])
            order = shuffled_rows(np.arange(start["taken"], len(rows)), len(rows), seed, start["epoch"])
            for taken, pieces in enumerate(rows.pieces(order), start["taken"] + 1):
                yield pieces, start | {"taken": taken}

    def _buffers(self, state: State) -> Iterator[tuple[TokenRows, TokenStore, State]]:
        unreported, seen = Counter[str](), Counts()
        while True:
            (records, where), is_barren = self._open(state["records"]), not state["buffer"]
            while taken := list(itertools.islice(records, self._source.buffer_size)):
                store, documents = self._tokenized(taken, state["documents"])
                rows = lay_out(store, self._reader.config, None)
                check_few_are_dropped(self._source.path, seen := seen + rows.counts, self._reader.config)
                unreported += rows.counts.dropped
                if len(rows):
                    rows.counts.dropped.update(
                        unreported - rows.counts.dropped
                    )  # With buffers that had no row
                    is_barren, unreported = False, Counter()
                    yield rows, store, state
                state = state | {
                    "buffer": state["buffer"] + 1,
                    "records": where(),
                    "documents": documents,
                    "taken": 0,
                }
            if is_barren:
                raise InputError(
                    f"{self._source.path} has nothing to train on. `unified-trainer data` without "
                    "`streaming` says why."
                )
            state = START | {"epoch": state["epoch"] + 1}

    def _tokenized(self, records: list[Record], number: int) -> tuple[TokenStore, int]:
        documents = self._reader.documents(self._source)
        documents.number = number
        blocks = list(documents.of_records(records))
        files = list(dict.fromkeys(record.file for record in records))
        store = TokenStore.in_memory(blocks, files, documents)
        self._reader.check_ids(store)
        return store, documents.number

"""Passes a data set's rows through the core's stages, which make windows of joined documents of them."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np

from unified_trainer.data.packing.constant_length import (
    DocumentBuffer,
    WindowPosition,
    cut_windows,
    fill_buffers,
)
from unified_trainer.data.tokenizing.documents import TokenBlock
from unified_trainer.data.tokenizing.workers import parallel_map
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.loaders.arguments import WindowOptions
from unified_trainer_hf.loaders.batches import Arrays
from unified_trainer_hf.loaders.documents import RowReader
from unified_trainer_hf.loaders.encoding import DocumentEncoder, vocabulary_sha256
from unified_trainer_hf.loaders.sources import SIDE_COLUMNS, as_rows, read_epoch, row_count

_UNSAVED_OPTIONS = {
    "infinite",
    "tokens_field",
    "return_cu_seqlens",
    "seqlen_cap",
    "shuffle_windows",
    "num_workers",
}


class DatasetWindows:
    """The windows of a data set, from any position on."""

    def __init__(self, tokenizer: Any, data: Any, options: WindowOptions) -> None:
        self.options = options
        self._data = as_rows(data, (options.content_field, options.tokens_field), SIDE_COLUMNS)
        self.encoder = DocumentEncoder(tokenizer, options)
        self._reader = RowReader(tokenizer, options)
        self.counts = self._reader.counts
        is_split_by_node = getattr(data, "_distributed", None) is not None  # Then `datasets` divides it.
        self.shards_by_default = options.infinite and not is_split_by_node

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The settings that a position's meaning depends on. Saved states and cache names hold them."""
        settings = {
            name: value for name, value in asdict(self.options).items() if name not in _UNSAVED_OPTIONS
        }
        if settings["max_sample_length"] is None:
            del settings["max_sample_length"]
        return {
            "tokenizer": vocabulary_sha256(self.encoder.tokenizer),
            "rows": row_count(self._data),
            **settings,
        }

    def read(self, start: WindowPosition) -> Iterator[tuple[Arrays, WindowPosition]]:
        """Yield each window with the position after it."""
        return self.cut(self.buffers(start), start)

    def buffers(self, start: WindowPosition) -> Iterator[DocumentBuffer]:
        options = self.options
        size = options.seq_length * options.num_of_sequences
        for epoch in itertools.count(start.epoch):
            first = start.row if epoch == start.epoch else 0
            rows = itertools.starmap(
                self._reader.read, read_epoch(self._data, options.shuffle_seed, epoch, first)
            )
            yield from fill_buffers(rows, epoch, first, size, options.chars_per_token)
            if not options.infinite:
                return

    def cut(
        self, buffers: Iterable[DocumentBuffer], start: WindowPosition
    ) -> Iterator[tuple[Arrays, WindowPosition]]:
        """Yield the windows of `buffers`, which begin at `start`, each with the position after it."""
        options = self.options
        length = options.seq_length
        shift = int(options.label_shift)
        seed = options.seed if options.shuffle_windows else None
        for block, offset, position in cut_windows(
            self._tokenize(buffers, start), start, length, shift, seed
        ):
            window = {
                "input_ids": block.tokens[offset : offset + length].copy(),
                "targets": block.tokens[offset + shift : offset + length + shift].copy(),
            }
            if options.return_cu_seqlens:
                window["cu_seqlens"] = self._cu_seqlens(block.ends, offset)
            yield window, position

    def _tokenize(
        self, buffers: Iterable[DocumentBuffer], start: WindowPosition
    ) -> Iterator[tuple[DocumentBuffer, TokenBlock]]:
        """Yield each buffer with its tokens, and refuse an epoch that has none."""
        has_tokens = start.row > 0
        for buffer, block in parallel_map(self.encoder, buffers, self.options.num_workers):
            has_tokens = has_tokens or len(block.tokens) > 0
            if buffer.ends_epoch:
                if not has_tokens:
                    raise self._empty_epoch_error(buffer.epoch)
                has_tokens = False
            yield buffer, block

    def _cu_seqlens(self, ends: Any, offset: int) -> Any:
        """Return the bounds of a window's documents, which are also cut every `seqlen_cap` tokens."""
        length = self.options.seq_length
        inside = (
            ends[np.searchsorted(ends, offset, "right") : np.searchsorted(ends, offset + length)] - offset
        )
        documents = itertools.pairwise([0, *inside.tolist(), length])
        cuts = [
            cut for first, last in documents for cut in range(first, last, self.options.seqlen_cap or length)
        ]
        return np.array([*cuts, length], np.int32)

    def _empty_epoch_error(self, epoch: int) -> InputError:
        if epoch and isinstance(self._data, Iterator):
            return InputError(
                "The data can be read only once. Give a list, or a stream that can start again."
            )
        return InputError(
            f"A pass over the data gave no tokens: {self.counts['empty']} rows were empty and "
            f"{self.counts['discarded']} discarded. Check the split, `content_field` and "
            "`source_datasets_to_discard`."
        )

"""Joins documents and cuts them into windows of one length. Saved states depend on the order."""

import itertools
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unified_trainer.data.order import shuffled_rows
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.seeds import derive_seed
from unified_trainer_hf.loaders.arguments import optional_whole, whole
from unified_trainer_hf.loaders.documents import Reader
from unified_trainer_hf.loaders.encoding import NOTHING, Document, Encoder, Run, meaning_sha256
from unified_trainer_hf.loaders.ranks import is_split_by_node
from unified_trainer_hf.loaders.sources import SIDE_COLUMNS, TOKENS, as_rows, row_count, rows_of
from unified_trainer_hf.loaders.workers import in_order

Arrays = dict[str, Any]


class Place(NamedTuple):
    """Before a window of the buffer that starts at a row of a pass."""

    epoch: int = 0
    row: int = 0
    window: int = 0
    tail: Run = NOTHING
    """What the buffers before it left over."""


class Buffer(NamedTuple):
    epoch: int
    row: int
    documents: list[Document]
    ends_the_pass: bool


class Windows:
    def __init__(
        self,
        tokenizer: Any,
        data: Any,
        seq_length: int,
        content_field: str,
        *,
        infinite: bool,
        seed: int,
        shuffle_seed: int | None = None,
        fim_rate: float = 0.0,
        fim_spm_rate: float = 0.0,
        bos_rate: float = 1.0,
        discard: Iterable[str] | None = (),
        num_of_sequences: int = 1024,
        chars_per_token: float = 3.6,
        label_shift: bool = True,
        max_sample_length: int | None = None,
        tokens_field: str = TOKENS,
        boundaries: bool = False,
        seqlen_cap: int | None = None,
        shuffle_windows: bool = True,
        num_workers: int = 0,
    ) -> None:
        if not (isinstance(chars_per_token, int | float) and chars_per_token > 0):
            raise InputError(f"`chars_per_token` is {chars_per_token!r}. Give a number above 0.")
        self.data = as_rows(data, (content_field, tokens_field), SIDE_COLUMNS)
        self.length, self.shift = whole("seq_length", seq_length), int(bool(label_shift))
        self.seed = whole("seed", seed, None)
        self.shuffle_seed = optional_whole("shuffle_seed", shuffle_seed, None)
        self.sequences, self.chars_per_token = whole("num_of_sequences", num_of_sequences), chars_per_token
        self.infinite, self.boundaries, self.shuffle_windows = infinite, boundaries, shuffle_windows
        self.cap = optional_whole("seqlen_cap", seqlen_cap) or self.length
        self.workers = whole("num_workers", num_workers, 0)
        self.encoder = Encoder(tokenizer, self.seed, bos_rate, fim_rate, fim_spm_rate)
        longest = optional_whole("max_sample_length", max_sample_length)
        self.reader = Reader(tokenizer, content_field, tokens_field, discard, longest)
        self.counts = self.reader.counts
        self.shards_by_default = infinite and not is_split_by_node(data)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What a place's meaning depends on."""
        draws, reader = self.encoder.draws, self.reader
        settings = {
            "tokenizer": meaning_sha256(reader.tokenizer),
            "rows": row_count(self.data),
            "content_field": reader.content_field,
            "seq_length": self.length,
            "seed": self.seed,
            "shuffle_seed": self.shuffle_seed,
            "fim_rate": draws.fim_rate,
            "fim_spm_rate": draws.fim_spm_rate,
            "bos_rate": draws.bos_rate,
            "source_datasets_to_discard": list(reader.discard),
            "num_of_sequences": self.sequences,
            "chars_per_token": self.chars_per_token,
            "label_shift": bool(self.shift),
        }
        if reader.longest is not None:
            settings["max_sample_length"] = reader.longest
        return settings

    def read(self, place: Place) -> Iterator[tuple[Arrays, Place]]:
        """Each window with the place after it."""
        return self.cut(self.buffers(place), place)

    def buffers(self, place: Place) -> Iterator[Buffer]:
        """None spans two passes, and the last of a pass may be empty."""
        start = place.row
        for epoch in itertools.count(place.epoch) if self.infinite else [place.epoch]:
            documents, size = [], 0.0
            for number, row in enumerate(rows_of(self.data, self.shuffle_seed, epoch, start), start):
                for content in self.reader(*row):
                    documents.append((number, content))
                    size += len(content) / (self.chars_per_token if isinstance(content, str) else 1)
                if size >= self.length * self.sequences:
                    yield Buffer(epoch, start, documents, False)
                    documents, size, start = [], 0.0, number + 1
            yield Buffer(epoch, start, documents, True)
            start = 0

    def cut(self, buffers: Iterable[Buffer], place: Place) -> Iterator[tuple[Arrays, Place]]:
        skipped, tail, has_content = place.window, place.tail, place.row > 0
        for buffer, run in in_order(partial(_tokenize, self.encoder), buffers, self.workers):
            has_content = has_content or len(run.tokens) > 0
            if buffer.ends_the_pass:
                if not has_content:
                    raise self._no_content(buffer.epoch)
                has_content = False
            tokens = np.concatenate([tail.tokens, run.tokens])
            ends = np.concatenate([tail.ends, run.ends + len(tail.tokens)])
            count = max(len(tokens) - self.shift, 0) // self.length
            starts = self._order(count, buffer, continues=len(tail.tokens) > 0) * self.length
            for done, start in enumerate(starts[skipped:].tolist(), skipped + 1):
                yield self._window(tokens, ends, start), Place(buffer.epoch, buffer.row, done, tail)
            used = count * self.length
            skipped, tail = 0, Run(tokens[used:].copy(), ends[ends > used] - used)

    def _order(self, count: int, buffer: Buffer, *, continues: bool) -> NDArray[np.int64]:
        """The window that finishes the last buffer stays first, so that passes do not mix."""
        order, kept = np.arange(count), int(continues)
        if self.shuffle_windows and count > kept + 1:
            seed = derive_seed(self.seed, "windows", buffer.row)
            order[kept:] = kept + shuffled_rows(np.arange(count - kept), count - kept, seed, buffer.epoch)
        return order

    def _window(self, tokens: NDArray[Any], ends: NDArray[Any], start: int) -> Arrays:
        end = start + self.length
        window = {
            "input_ids": tokens[start:end].copy(),
            "targets": tokens[start + self.shift : end + self.shift].copy(),
        }
        if self.boundaries:
            inside = ends[np.searchsorted(ends, start, "right") : np.searchsorted(ends, end)] - start
            segments = itertools.pairwise([0, *inside.tolist(), self.length])
            cuts = [cut for first, last in segments for cut in range(first, last, self.cap)]
            window["cu_seqlens"] = np.array([*cuts, self.length], np.int32)
        return window

    def _no_content(self, epoch: int) -> InputError:
        if epoch and isinstance(self.data, Iterator):
            return InputError(
                "The data can be read only once. Give a list, or a stream that can start again."
            )
        return InputError(
            f"A pass over the data gave no tokens: {self.counts['empty']} rows were empty and "
            f"{self.counts['discarded']} discarded. Check the split, `content_field` and "
            "`source_datasets_to_discard`."
        )


def _tokenize(encoder: Encoder, buffer: Buffer) -> tuple[Buffer, Run]:
    return buffer._replace(documents=[]), encoder(buffer.documents, buffer.epoch)

"""Concatenates documents, a buffer at a time, and cuts them into windows. The order is a stored format."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unified_trainer.data.order import shuffled_rows
from unified_trainer.data.tokenizing.documents import TokenBlock
from unified_trainer.utils.seeds import derive_seed

Document = str | NDArray[Any]
"""A text, or its token ids."""

_NO_TOKENS = TokenBlock(np.empty(0, np.int64), np.empty(0, np.int64))


class DocumentBuffer(NamedTuple):
    """The documents of consecutive rows of an epoch, from `row` on, each with the number of its row."""

    epoch: int
    row: int
    documents: list[tuple[int, Document]]
    ends_epoch: bool


class WindowPosition(NamedTuple):
    """The position before a `window` of the buffer that starts at a `row` of an `epoch`."""

    epoch: int = 0
    row: int = 0
    window: int = 0
    tail: TokenBlock = _NO_TOKENS
    """The tokens that earlier buffers left over."""


def fill_buffers(
    rows: Iterable[list[Document]], epoch: int, start: int, tokens: int, chars_per_token: float
) -> Iterator[DocumentBuffer]:
    """Group an epoch's rows, from the row `start` on, into buffers of about `tokens`, and a rest."""
    documents: list[tuple[int, Document]] = []
    size = 0.0
    for number, row in enumerate(rows, start):
        for document in row:
            documents.append((number, document))
            size += len(document) / (chars_per_token if isinstance(document, str) else 1)
        if size >= tokens:
            yield DocumentBuffer(epoch, start, documents, False)
            documents, size = [], 0.0
            start = number + 1
    yield DocumentBuffer(epoch, start, documents, True)


def cut_windows(
    buffers: Iterable[tuple[DocumentBuffer, TokenBlock]],
    start: WindowPosition,
    length: int,
    shift: int,
    seed: int | None,
) -> Iterator[tuple[TokenBlock, int, WindowPosition]]:
    """Yield each window as a block and its offset there, with the position after it.

    A window has `length` + `shift` tokens. With a seed, the windows of each buffer are shuffled.
    """
    skipped, tail = start.window, start.tail
    for buffer, new in buffers:
        ends = np.concatenate([tail.ends, new.ends + len(tail.tokens)])
        block = TokenBlock(np.concatenate([tail.tokens, new.tokens]), ends)
        count = max(len(block.tokens) - shift, 0) // length
        order = np.arange(count)
        fixed = int(len(tail.tokens) > 0)  # The window with the tail stays first, so that epochs do not mix.
        if seed is not None and count > fixed + 1:
            buffer_seed = derive_seed(seed, "windows", buffer.row)
            rest = count - fixed
            order[fixed:] = fixed + shuffled_rows(np.arange(rest), rest, buffer_seed, buffer.epoch)
        for done, index in enumerate(order[skipped:].tolist(), skipped + 1):
            yield block, index * length, WindowPosition(buffer.epoch, buffer.row, done, tail)
        used = count * length
        tail = TokenBlock(block.tokens[used:].copy(), ends[ends > used] - used)
        skipped = 0

"""Samples for many prompts at a time. A row that finishes gives way to the next prompt that waits."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from unified_trainer.engine.decoder import Decoder, NewDecoder
from unified_trainer.generation.prefill import LOOK_AHEAD, Prefiller
from unified_trainer.generation.sampling import NOT_FINITE, Draw
from unified_trainer.generation.stops import Ending, TextStream
from unified_trainer.utils.errors import InputError

BATCH_SIZE = 16
"""The default number of rows."""
_TOKENS_RESERVED = 512
"""The most new tokens for which the caches get room in advance. They grow if a sample needs more."""


class NotFiniteError(InputError):
    def __init__(self) -> None:
        super().__init__(
            "The model's output is not finite: its training diverged. Name an earlier checkpoint."
        )


class Request(NamedTuple):
    """One prompt. Its sample follows from the weights and these values, whatever else is in the batch."""

    prompt: Sequence[int]
    max_tokens: int
    ending: Ending = Ending()
    seed: int = 0


class Completion(NamedTuple):
    text: str
    tokens: list[int]
    """The sampled tokens, including those of the stop."""
    is_cut_off: bool
    """True if `max_tokens` ended it."""
    entropy: float = 0.0
    """The summed entropy of its tokens, if the draw is `with_entropy`."""


class Update(NamedTuple):
    """What one token adds to the sample of the request at `place`."""

    place: int
    text: str
    completion: Completion | None
    """The whole sample, once it has ended."""


class _Row:
    """A request that is being sampled, in one row of the decoder."""

    def __init__(self, place: int, request: Request, context: int | None) -> None:
        self.place, self.request = place, request
        self.window = list(request.prompt[-context:] if context else request.prompt)
        """The tokens that the model sees. The decoder has had all but the last."""
        self.bits = np.random.Philox(key=request.seed)
        self.is_done = False
        self._stream = TextStream(request.ending)
        self._tokens: list[int] = []
        self._texts: list[str] = []
        self._entropy = 0.0

    def add(self, token: int, piece: bytes, entropy: float) -> Update:
        self._entropy += entropy
        self.window.append(token)
        self._tokens.append(token)
        is_stop = token in self.request.ending.ids
        is_last = is_stop or len(self._tokens) >= self.request.max_tokens
        self._texts.append(text := self._stream.add(b"" if is_stop else piece, is_last=is_last))
        self.is_done = is_last or self._stream.has_stopped
        if not self.is_done:
            return Update(self.place, text, None)
        is_cut_off = not (is_stop or self._stream.has_stopped)
        whole = Completion("".join(self._texts), self._tokens, is_cut_off, self._entropy)
        return Update(self.place, text, whole)


@dataclass(frozen=True)
class BatchGenerator:
    """Samples from one model. When a sample outgrows the `context`, only the later half is kept."""

    new_decoder: NewDecoder
    draw: Draw
    pieces: Sequence[bytes]
    """The bytes that each id stands for."""
    context: int | None
    batch_size: int = BATCH_SIZE

    def complete(self, requests: Iterable[Request]) -> Iterator[Completion]:
        """Yield the completions in the order of the requests, of which only a few are read ahead."""
        ready: dict[int, Completion] = {}
        place = 0
        for update in self.stream(requests):
            if update.completion:
                ready[update.place] = update.completion
            while place in ready:
                yield ready.pop(place)
                place += 1

    def stream(self, requests: Iterable[Request]) -> Iterator[Update]:
        """Yield an update for each token, as it is sampled."""
        unread = (_Row(place, request, self.context) for place, request in enumerate(requests))
        if not (waiting := deque(itertools.islice(unread, self.batch_size + LOOK_AHEAD))):
            return
        size = min(self.batch_size, len(waiting))
        decoder = self.new_decoder(size)
        prefiller = Prefiller(decoder)
        rows: list[_Row] = []
        while True:
            free = [index for index, row in enumerate(rows) if row.is_done] + list(range(len(rows), size))
            for index in free:
                if waiting:
                    row = waiting.popleft()
                    waiting.extend(itertools.islice(unread, 1))
                    rows[index : index + 1] = [row]
                    decoder.reserve(self._room_for(row))
                    prefiller.fill(index, row.window, (later.window for later in waiting))
            _close_gaps(decoder, rows)
            if not rows:
                return
            for index, row in enumerate(rows):
                if self.context and len(row.window) > self.context:
                    row.window = row.window[-max(1, self.context // 2) :]
                    Prefiller(decoder).fill(index, row.window)
            for row, token, entropy in zip(rows, *self._next_tokens(decoder, rows), strict=True):
                yield row.add(token, self.pieces[token], entropy)

    def _room_for(self, row: _Row) -> int:
        length = len(row.window) - 1 + min(row.request.max_tokens, _TOKENS_RESERVED)
        return min(length, self.context or length)

    def _next_tokens(self, decoder: Decoder, rows: list[_Row]) -> tuple[list[int], list[float]]:
        """Return each row's next token, and its entropy."""
        starts = np.array([len(row.window) - 1 for row in rows], np.int32)
        last = np.array([row.window[-1:] for row in rows], np.int32)
        decoder.reserve(int(starts.max()) + 1)
        noise = np.stack([self.draw.noise(row.bits) for row in rows])
        drawn = decoder.step(starts, last, self.draw, noise)
        tokens, entropies = drawn.T if self.draw.with_entropy else (drawn, np.zeros(len(rows)))
        if NOT_FINITE in tokens:
            raise NotFiniteError
        return tokens.astype(np.int64).tolist(), entropies.tolist()


def _close_gaps(decoder: Decoder, rows: list[_Row]) -> None:
    """Remove the rows that are done. The last of the others take their places, so that none is computed."""
    for index in reversed(range(len(rows))):
        if rows[index].is_done:
            last = rows.pop()
            if index < len(rows):
                decoder.load(index, decoder.save(len(rows), len(last.window) - 1))
                rows[index] = last

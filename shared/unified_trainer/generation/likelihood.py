"""The log-probability of given tokens after a prompt, for many pairs at a time."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from unified_trainer.engine.decoder import ArrayOps, Decoder, NewDecoder, ceil_power_of_two
from unified_trainer.generation.batching import BATCH_SIZE, NotFiniteError
from unified_trainer.generation.prefill import LOOK_AHEAD, Prefiller

_TOKENS_AT_A_TIME = 256
"""The tokens of all rows whose logits exist at once."""


class Continuation(NamedTuple):
    """A prompt of one token or more, and what follows it. The model must have room for all but the last."""

    prompt: Sequence[int]
    tokens: Sequence[int]


class Likelihood(NamedTuple):
    log_probability: float
    is_greedy: bool
    """True if each token is the likeliest at its place."""


def likelihoods(
    new_decoder: NewDecoder,
    continuations: Iterable[Continuation],
    context: int | None,
    batch_size: int = BATCH_SIZE,
) -> Iterator[Likelihood]:
    """Yield the likelihood of each continuation in turn. Neighbours with one prompt compute it once."""
    unread = iter(continuations)
    if not (waiting := deque(itertools.islice(unread, batch_size + LOOK_AHEAD))):
        return
    decoder = new_decoder(min(batch_size, len(waiting)))
    prefiller = Prefiller(decoder)
    while waiting:
        batch = list(itertools.islice(waiting, batch_size))
        longest_first = np.argsort([-len(one.tokens) for one in batch], kind="stable")
        rows = np.argsort(longest_first).tolist()
        for row in rows:
            prefiller.fill(row, waiting.popleft().prompt, (later.prompt for later in waiting))
        scores = _score_rows(decoder, [batch[index] for index in longest_first], context)
        yield from (scores[row] for row in rows)
        waiting.extend(itertools.islice(unread, batch_size))


def _score_rows(decoder: Decoder, rows: list[Continuation], context: int | None) -> list[Likelihood]:
    """Score rows that are sorted from the longest to the shortest, so that those with tokens left lead."""
    totals, is_greedy = np.zeros(len(rows)), np.ones(len(rows), bool)
    sequences = [[row.prompt[-1], *row.tokens] for row in rows]
    done = 0
    while active := [row for row in rows if len(row.tokens) > done]:
        starts = np.array([len(row.prompt) - 1 + done for row in active], np.int32)
        room = max(1, _TOKENS_AT_A_TIME // len(active))
        room = min(room, context - int(starts.max())) if context else room
        count = min(ceil_power_of_two(len(active[-1].tokens) - done), ceil_power_of_two(room + 1) // 2)
        parts = [sequence[done : done + count + 1] for sequence in sequences[: len(active)]]
        padded = np.array([part + [0] * (count + 1 - len(part)) for part in parts], np.int32)
        decoder.reserve(int(starts.max()) + count)
        scores = decoder.step(starts, padded[:, :-1].copy(), _target_scores, padded[:, 1:].copy())
        for index, part in enumerate(parts):
            log_probabilities, below_best = scores[index, : len(part) - 1].astype(np.float64).T
            totals[index] += log_probabilities.sum()
            is_greedy[index] &= not below_best.any()
        done += count
    if np.isnan(totals).any():
        raise NotFiniteError
    return list(map(Likelihood, totals.tolist(), is_greedy.tolist()))


def _target_scores(ops: ArrayOps, logits: Any, targets: Any) -> Any:
    """Return each target's log-probability, and how far its logit lies below the largest."""
    xp, shifted = ops.xp, logits - ops.largest(logits, 1)
    own = ops.take(shifted, targets[..., None])[..., 0]
    return xp.stack([own - xp.log(ops.total(xp.exp(shifted))), own], -1)

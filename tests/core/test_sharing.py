"""Decoding on several processes, which are threads here. `slow/test_scored_runs.py` has real ones."""

import threading

import numpy as np
import pytest

from rank_threads import on_all, thread_worlds
from unified_trainer import InputError
from unified_trainer.evaluation.sharing import SharedDecoding, SharedFailure
from unified_trainer.generation.batching import NotFiniteError


class ShardedDecoder:
    """Each step waits for all ranks, as a collective does, and each rank rounds in its own way."""

    def __init__(self, rank, barrier):
        self.rank, self.barrier = rank, barrier

    def step(self, value, *unused):
        self.barrier.wait()
        return np.array([[value, value + self.rank * (value % 2)]], np.float32)


def outcomes(work, is_sharded):
    """What each of three ranks gets. `work` also takes the true rank."""
    barrier = threading.Barrier(3, timeout=10)

    def on_one(world):
        own = world.rank_info.rank
        decoder = ShardedDecoder(own, barrier)
        try:
            return SharedDecoding(lambda rows: decoder, world, is_sharded).results(
                lambda *given: work(own, *given)
            )
        except SharedFailure as failure:
            return f"{type(failure.error).__name__}: {failure.error}"

    return on_all(on_one, thread_worlds(3))


@pytest.mark.parametrize("count", [0, 2, 7])
def test_all_get_every_share_in_order(count):
    items = [0.1, None, "é\x00\ud7ff", -1e300, 5, "", 7][:count]
    assert outcomes(lambda own, new, rank, ranks: items[rank::ranks], False) == [items] * 3


def test_with_sharded_weights_all_follow_rank_0():
    def work(own, new, rank, ranks):
        decoder = new(1)
        steps = [decoder.step(value, None, None).tolist() for value in range(4)[rank::ranks]]
        assert steps == [[[value, value]] for value in range(4)]
        return [*steps, own]

    assert outcomes(work, True) == [[[[0, 0]], [[1, 1]], [[2, 2]], [[3, 3]], 0]] * 3


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("at", [0, 2])
@pytest.mark.parametrize(
    ("error", "others"),
    [
        (InputError("Bad."), "InputError: Bad."),
        (KeyError("x"), "RunError: Rank 1 failed to answer a prompt: KeyError: 'x'."),
        (NotFiniteError(), None),
    ],
)
def test_what_ends_one_rank_ends_all(is_sharded, at, error, others):
    def work(own, new, rank, ranks):
        decoder = new(1)
        for value in range(3):
            if is_sharded:
                decoder.step(value, None, None)
            if (own, value) == (1, at):
                raise error
            yield value

    own = others and f"{type(error).__name__}: {error}"
    assert outcomes(work, is_sharded) == [others, own, others]

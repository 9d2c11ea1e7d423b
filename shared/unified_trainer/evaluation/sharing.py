"""Divides decoding among the processes of a run, so that all get every result, or all fail."""

import base64
import traceback
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from unified_trainer.distributed.world import World
from unified_trainer.engine.decoder import Decoder, NewDecoder, Readout
from unified_trainer.generation.batching import NotFiniteError
from unified_trainer.utils.errors import InputError, RunError, first_line

T = TypeVar("T")

Work = Callable[[NewDecoder, int, int], Iterable[Any]]
"""A function of `new_decoder`, `rank` and `ranks` that yields a JSON value for each item of that rank.

A rank has the items `[rank::ranks]`.
"""


class SharedFailure(Exception):
    """The work failed somewhere. Every process gets this at the same point, so they can still save."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


@dataclass(frozen=True)
class SharedDecoding:
    """Runs work that decodes on all processes, and gathers its results.

    With whole weights each process takes its share of the items. With sharded ones, every process takes
    every item, since each call of a decoder needs them all.
    """

    new_decoder: NewDecoder
    world: World
    is_sharded: bool

    def results(self, work: Work) -> list[Any] | None:
        """Return the values of all items in order, or None if the model's output is not finite."""
        world, rank, ranks = self.world, self.world.rank_info.rank, self.world.rank_info.processes
        lockstep = _Lockstep(self.new_decoder, world) if self.is_sharded and ranks > 1 else None
        values: list[Any] | None = []
        failure = None
        try:
            values = list(work(lockstep.decoder, 0, 1) if lockstep else work(self.new_decoder, rank, ranks))
        except _OthersHaveEnded:
            pass
        except NotFiniteError:
            values = None
        except Exception as error:
            if lockstep and lockstep.is_in_a_call:  # The others wait in a collective, until this one ends.
                raise
            failure = error
            traceback.clear_frames(error.__traceback__)  # They hold the caches, and a save needs memory.
        if lockstep:
            lockstep.end()
            if rank and values:  # A user's metric may differ between the ranks, so one counts.
                values = []
        shares, problems = zip(
            *world.gather_values([values, failure and _describe(failure, rank)]), strict=True
        )
        if problem := next(filter(None, problems), None):
            is_bad_input, message = problem
            raise SharedFailure(failure or (InputError if is_bad_input else RunError)(message))
        if None in shares:
            return None
        places = range(max(map(len, shares)))
        return [share[place] for place in places for share in shares if place < len(share)]


def _describe(error: Exception, rank: int) -> tuple[bool, str]:
    """Return whether an error is one of bad input, and its message for the other processes."""
    if isinstance(error, InputError):
        return True, str(error)
    return False, f"Rank {rank} failed to answer a prompt: {type(error).__name__}: {first_line(error)}."


class _OthersHaveEnded(Exception):
    """Another process has given up its work, so this one cannot call its decoder again."""


class _Lockstep:
    """Keeps the processes in the same calls of their decoders, each of which may be a collective."""

    def __init__(self, new_decoder: NewDecoder, world: World) -> None:
        self._new_decoder, self._world = new_decoder, world
        self._has_ended = self.is_in_a_call = False

    def decoder(self, rows: int) -> Decoder:
        return _LockstepDecoder(self.call(self._new_decoder, rows), self)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function once all processes have come to it."""
        self.is_in_a_call = True
        if self._world.any(False):
            self._has_ended = True
            raise _OthersHaveEnded
        result = function(*arguments)
        self.is_in_a_call = False
        return result

    def end(self) -> None:
        """Tell the others, who have either ended too or wait before their next call."""
        if not self._has_ended:
            self._world.any(True)

    def as_on_rank_0(self, result: NDArray[Any]) -> NDArray[Any]:
        """Return rank 0's array. Devices may round differently, and a near tie would part their ways."""
        content = result.tobytes()
        if len(set(self._world.gather(zlib.crc32(content) - 2**31))) == 1:
            return result
        text = self._world.broadcast(base64.b64encode(content).decode())
        return np.frombuffer(base64.b64decode(text), result.dtype).reshape(result.shape)


@dataclass(frozen=True)
class _LockstepDecoder:
    """A decoder whose every call goes through a `_Lockstep`."""

    own: Decoder
    lockstep: _Lockstep

    def reserve(self, length: int) -> None:
        self.lockstep.call(self.own.reserve, length)

    def save(self, row: int, length: int) -> Any:
        return self.lockstep.call(self.own.save, row, length)

    def load(self, row: int, state: Any) -> None:
        self.lockstep.call(self.own.load, row, state)

    def prefill(self, row: int, start: int, tokens: NDArray[Any]) -> None:
        self.lockstep.call(self.own.prefill, row, start, tokens)

    def step(
        self, starts: NDArray[Any], tokens: NDArray[Any], readout: Readout, *arrays: NDArray[Any]
    ) -> NDArray[Any]:
        lockstep = self.lockstep
        return lockstep.call(lambda: lockstep.as_on_rank_0(self.own.step(starts, tokens, readout, *arrays)))

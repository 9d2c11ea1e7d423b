"""Computes a recurrent model's long rows one chunk at a time, so that memory does not grow with their length.

    first, without gradients      0 ─► chunk 1 ─► state ─► chunk 2 ─► state
    then, each with its loss      chunk 1 ◄─ gradient ◄─ chunk 2 ◄─ gradient ◄─ chunk 3

Only the states between the chunks are kept. To an engine a chunk is a micro-batch with a `ChunkState`: it
adds `later_loss` to what it differentiates, and also takes the gradient by the state before the chunk. So the
gradients add up to those of the whole row. This file holds the order of that work for all backends.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from unified_trainer.engine.objective import CHUNK_COUNT, OTHER_TOTALS, Objective, is_for_objective
from unified_trainer.engine.protocol import NO_TARGET, Array, Batch, LossOutput, Step
from unified_trainer.engine.recipe import Recipe
from unified_trainer.engine.targets import CONTINUES, unshared
from unified_trainer.models.chunk_state import (
    PREVIOUS_SEGMENT,
    STATE,
    ChunkState,
    State,
    is_recurrent,
    map_states,
    zero_state,
)
from unified_trainer.models.lookback import PLACES, SPREAD
from unified_trainer.models.specs import Architecture
from unified_trainer.models.wkv7 import CHUNK
from unified_trainer.utils.seeds import derive_seed
from unified_trainer.utils.trees import map_leaves

TAUGHT = "teacher_states"
"""The field of a chunk with what the teacher's head multiplies, as [rows, tokens, width]."""
_FILLERS = {"labels": NO_TARGET}


class Pass(NamedTuple):
    """One forward and backward pass of a step: a micro-batch, or a chunk of one."""

    batch: Batch
    seed: int
    is_last: bool
    state: ChunkState | None = None


def whole_passes(step: Step) -> Iterator[Pass]:
    """Yield a pass for each micro-batch."""
    batches = step.batch.micro_batches
    for count, (batch, seed) in enumerate(zip(batches, step.dropout_seeds, strict=True), 1):
        yield Pass(batch, seed, count == len(batches))


def chunk_width(tokens: int, limit: int) -> int:
    """Return the length of a row's chunks. They are as few as the limit allows, and all alike."""
    width = -(-tokens // -(-tokens // limit))
    return min(limit, tokens, width + -width % CHUNK)


class ChunkEngine(Protocol):
    """What an engine does with one chunk. Each call sets `after` in the chunk's `STATE`."""

    def advance(self, chunk: Batch, seed: int) -> None:
        """Run the blocks without gradients, with the dropout that a pass with this seed has."""

    def evaluate(self, batch: Batch) -> LossOutput: ...

    def token_values(self, batch: Batch) -> Array: ...


@dataclass
class LongRows:
    """Cuts an engine's long batches into chunks, and has it compute them."""

    engine: ChunkEngine
    model: Architecture
    recipe: Recipe
    to_device: Callable[[Array], Any]
    store: Callable[[Any, Any], Any] = lambda room, array: array
    """Returns an array as it is to be kept. A framework that can copies it into the room."""
    objective: Objective = field(default_factory=Objective)
    teacher: Callable[[Batch], Array] | None = None
    """Returns the field `TAUGHT` for a whole batch."""

    def cuts(self, batch: Batch) -> bool:
        """Return whether a batch is computed in chunks. That follows from its shape, so all ranks agree."""
        limit = self.recipe.chunk_length
        is_long = limit is not None and batch.get(SPREAD, batch["labels"]).shape[1] > limit
        return is_long and is_recurrent(self.model)

    def passes(self, step: Step) -> Iterator[Pass]:
        """Yield a step's passes. The engine must finish each before it asks for the next."""
        for whole in whole_passes(step):
            yield from self._backward(whole) if self.cuts(whole.batch) else [whole]

    def evaluate(self, batch: Batch) -> LossOutput:
        chunks = self._for_loss(batch)
        if self._needs_totals(chunks):
            values, states = self._forward(chunks, self.engine.token_values)
            last = self._with_totals(chunks, values, 1)[-1]
            return self.engine.evaluate({**last, STATE: ChunkState(states[-2])})
        outputs, _ = self._forward(chunks, self.engine.evaluate)
        weight = sum(output.weight for output in outputs)

        def mean(values: list[Any]) -> Any:
            total = sum(value * output.weight for value, output in zip(values, outputs, strict=True))
            return total / (weight + (weight == 0))

        metrics = {name: mean([output.metrics[name] for output in outputs]) for name in outputs[0].metrics}
        return LossOutput(mean([output.mean for output in outputs]), weight, metrics)

    def token_values(self, batch: Batch) -> Array:
        return self._by_token(self.engine.token_values, self._for_loss(batch), batch)

    def by_token(self, compute: Callable[[Batch], Array], batch: Batch) -> Array:
        """Return `compute(batch)`, which is [rows, tokens, ...] on the host, in chunks if it is long."""
        return (
            self._by_token(compute, self._cut(unshared(batch)), batch) if self.cuts(batch) else compute(batch)
        )

    def _by_token(self, compute: Callable[[Batch], Array], chunks: list[Batch], batch: Batch) -> Array:
        joined = np.concatenate(self._forward(chunks, compute)[0], 1)
        has_target = batch["labels"] != NO_TARGET
        rows, tokens = np.nonzero(has_target)
        values = np.zeros((*has_target.shape, *joined.shape[2:]), np.float32)
        values[has_target] = joined[rows, batch[PLACES][has_target] if SPREAD in batch else tokens]
        return values

    def _backward(self, whole: Pass) -> Iterator[Pass]:
        chunks = self._for_loss(whole.batch)
        seeds = [derive_seed(whole.seed, "chunk", index) for index in range(len(chunks))]
        if self._needs_totals(chunks):  # Such an objective allows no dropout.
            values, states = self._forward(chunks, self.engine.token_values)
            chunks, states = self._with_totals(chunks, values, len(chunks)), states[:-1]
        elif len(chunks) > 1:
            _, states = self._forward(chunks[:-1], self.engine.advance, seeds)
        else:
            states = [self._zeros(whole.batch)]
        gradient: State | None = self._zeros(whole.batch)
        while chunks:
            state = ChunkState(states.pop(), gradient)
            yield Pass(chunks.pop(), seeds.pop(), whole.is_last and not chunks, state)
            gradient = state.gradient

    def _forward(
        self, chunks: list[Batch], compute: Callable[..., Any], *arguments: Iterable[Any]
    ) -> tuple[list[Any], list[State]]:
        """Return the result of each chunk, and the states before, between and after them.

        The states have their room from the start. Made in a chunk, they would break up a CPU's free memory.
        """
        results, states = [], [self._zeros(chunks[0]) for _ in range(len(chunks) + 1)]
        for index, (chunk, *own) in enumerate(zip(chunks, *arguments, strict=False)):
            state = ChunkState(states[index])
            results.append(compute({**chunk, STATE: state}, *own))
            states[index + 1] = map_states(self.store, states[index + 1], state.after)
        return results, states

    def _zeros(self, batch: Batch) -> State:
        return map_leaves(self.to_device, zero_state(self.model, len(batch["labels"])))

    def _needs_totals(self, chunks: list[Batch]) -> bool:
        return is_for_objective(chunks[0]) and not self.objective.is_sum_over_targets

    def _with_totals(self, chunks: list[Batch], values: list[Array], count: int) -> list[Batch]:
        """Give each chunk the objective's totals of the others. The losses of `count` will be added up."""
        totals = [self.objective.totals(np, *pair) for pair in zip(values, chunks, strict=True)]
        total, counts = np.sum(totals, 0, np.float64), np.full(len(values[0]), count, np.float32)
        fields = ({OTHER_TOTALS: np.float32(total - own), CHUNK_COUNT: counts} for own in totals)
        return [{**chunk, **more} for chunk, more in zip(chunks, fields, strict=True)]

    def _for_loss(self, batch: Batch) -> list[Batch]:
        if self.teacher and is_for_objective(batch):
            batch = {**batch, TAUGHT: self.teacher(batch)}
        return self._cut(unshared(batch))

    def _cut(self, batch: Batch) -> list[Batch]:
        """Return chunks of one shape. Those after the last target are left out, but devices keep in step."""
        assert self.recipe.chunk_length is not None
        shape = batch["labels"].shape
        width = chunk_width(shape[1], self.recipe.chunk_length)
        used = int(np.flatnonzero((batch["labels"] != NO_TARGET).any(0)).max(initial=0)) + 1
        chunks = []
        for start in range(0, shape[1] if self.recipe.assignment.devices > 1 else used, width):
            chunk = {
                name: _filled(x[:, start : start + width], width, _FILLERS.get(name, 0))
                if x.shape[:2] == shape
                else x
                for name, x in batch.items()
            }
            if "segment_ids" in batch:
                chunk[PREVIOUS_SEGMENT] = batch["segment_ids"][:, max(0, start - 1)].copy()
            if start + width < used:
                chunk[CONTINUES] = np.ones(shape[0], bool)
            chunks.append(chunk)
        return chunks


def _filled(x: Array, width: int, filler: int) -> Array:
    """Return [rows, tokens, ...], filled up to so many tokens."""
    if x.shape[1] == width:
        return np.ascontiguousarray(x)
    return np.pad(x, [(0, 0), (0, width - x.shape[1]), *[(0, 0)] * (x.ndim - 2)], constant_values=filler)


def at_tokens(states: Array, batch: Batch) -> Array:
    """Return the states of a batch's targets, which further ones may follow, as [rows, tokens, width]."""
    has_target = batch["labels"] != NO_TARGET
    placed = np.zeros((*has_target.shape, states.shape[1]), np.float32)
    placed[has_target] = states[: has_target.sum()]
    return placed

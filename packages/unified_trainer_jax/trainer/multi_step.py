"""Runs several small steps in one call, since on a CPU a call costs more than such a step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from unified_trainer.engine.protocol import WEIGHTS, Array, Step, StepResult
from unified_trainer.engine.update_rule import Counters
from unified_trainer.engine.user_loss import Call
from unified_trainer_jax.engine import JaxEngine, control_of
from unified_trainer_jax.model_graph import ModelGraph
from unified_trainer_jax.optimizer import Groups
from unified_trainer_jax.tensors import Tensors

_STEPS = 16
_SMALL_MODEL, _SMALL_BATCH = 2**21, 2**17
"""The most bytes of the weights, and of one array of a batch, in a step that counts as small."""

HostResults = tuple[list[float], StepResult, Counters]
"""The losses of some steps, and the result and the counters of the last, on the host."""


class _StepGroup:
    """Steps whose batches have one signature. How steps fall into groups changes no bit of the results."""

    def __init__(self, signature: Any, leaves: list[Array]) -> None:
        self.signature, self.count = signature, 0
        self.stacks = [np.zeros((_STEPS, *leaf.shape), leaf.dtype) for leaf in leaves]
        self.losses: jax.Array
        self.last: tuple[StepResult, Counters]


class _PendingLoss:
    def __init__(self, engine: "MultiStepEngine", group: _StepGroup) -> None:
        self._engine, self.group, self.index = engine, group, group.count

    def __float__(self) -> float:
        return self._engine.request([StepResult(self, None)])()[0][0]


class _Flushing:
    """An attribute of the engine that runs the pending steps before it is read or replaced."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, engine: "MultiStepEngine", owner: type) -> Any:
        engine.flush()
        return vars(engine)[self._name]

    def __set__(self, engine: "MultiStepEngine", value: Any) -> None:
        engine.flush()
        vars(engine)[self._name] = value


class MultiStepEngine(JaxEngine):
    """An engine whose small steps wait until their group is full or something is read."""

    tensors: Any = _Flushing()
    buffers: Any = _Flushing()
    counters: Any = _Flushing()
    _pending: _StepGroup | None = None

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        is_small = sum(weight.nbytes for weight in self.tensors[WEIGHTS].values()) <= _SMALL_MODEL
        self.groups_steps = is_small and self._jit_compile and not self.mesh

    def use(self, graph: ModelGraph) -> None:
        self.flush()
        super().use(graph)
        self._run_group = jax.jit(functools.partial(self._pure_steps), donate_argnums=(0, 1))
        self._traced: set[Any] = set()

    def step(self, step: Step) -> StepResult:
        if not self.groups_steps or len(step.batch.micro_batches) > 1:
            return super().step(step)
        args, kwargs, size = step.batch.micro_batches[0]
        leaves, structure = jax.tree.flatten((args, kwargs))
        if not all(type(leaf) is np.ndarray and leaf.nbytes <= _SMALL_BATCH for leaf in leaves):
            return super().step(step)
        signature = structure, size, *((leaf.shape, leaf.dtype) for leaf in leaves)
        leaves.append(control_of(step, step.dropout_seeds[0]))
        group = self._pending
        if group is None or group.signature != signature:
            self.flush()
            group = self._pending = _StepGroup(signature, leaves)
        for stack, leaf in zip(group.stacks, leaves, strict=True):
            stack[group.count] = leaf
        result = StepResult(_PendingLoss(self, group), None)
        group.count += 1
        self.version += 1
        # A new signature starts at once, so that an error in the loss names its own batch.
        if group.count == _STEPS or signature not in self._traced:
            self.flush()
            self._traced.add(signature)
        return result

    def flush(self) -> None:
        group, self._pending = self._pending, None
        if group is None:
            return
        structure, size, *_ = group.signature
        *stacks, controls = group.stacks
        group.stacks = []
        sizes: Any = np.full(_STEPS, size, np.int32)
        args, kwargs = structure.unflatten(stacks)
        stacked = Call(args, kwargs, sizes), controls
        done = self._run_group(self.tensors, self.counters, self.buffers, stacked, group.count)
        self.tensors, self.counters, changed, group.losses, group.last = done
        self.buffers |= changed

    def request(self, results: Sequence[StepResult]) -> Callable[[], HostResults]:
        """Start the pending steps, and return a function that reads these results, the latest last."""
        self.flush()
        losses = [result.loss for result in results]
        groups = {id(loss.group): loss.group.losses for loss in losses if isinstance(loss, _PendingLoss)}
        plain = [None if isinstance(loss, _PendingLoss) else loss for loss in losses]
        last = losses[-1].group.last if plain[-1] is None else (results[-1], self.counters)

        @functools.cache
        def read() -> HostResults:
            of_groups, of_others, (result, counters) = jax.device_get((groups, plain, last))
            values = [
                float(of_groups[id(loss.group)][loss.index] if value is None else value)
                for loss, value in zip(losses, of_others, strict=True)
            ]
            return values, result, counters

        if plain[-1] is not None:
            read()  # The next step donates the counters.
        return read

    def _pure_steps(
        self, tensors: Groups, counters: Counters, buffers: Tensors, stacked: Any, count: jax.Array
    ) -> Any:
        """Run the first `count` steps of `stacked`, which holds their batches and their controls."""

        def row(index: Any) -> Any:
            return jax.tree.map(lambda stack: stack[index], stacked)

        def body(index: jax.Array, carry: Any) -> Any:
            tensors, counters, changed, (losses, _) = carry
            *state, result = step(tensors, counters, buffers | changed, *row(index))
            return *state, (losses.at[index].set(result.loss), result)

        step = jax.jit(functools.partial(self._pure_step))  # So that the user's loss is traced only once
        _, _, changed, result = step.eval_shape(tensors, counters, buffers, *row(0))
        results = jnp.zeros(_STEPS, result.loss.dtype), jax.tree.map(jnp.zeros_like, result)
        start = tensors, counters, {name: buffers[name] for name in changed}, results
        tensors, counters, changed, (losses, result) = jax.lax.fori_loop(0, count, body, start)
        return tensors, counters, changed, losses, (result, jax.tree.map(jnp.copy, counters))

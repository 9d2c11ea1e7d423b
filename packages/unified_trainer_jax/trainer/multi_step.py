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
from unified_trainer_jax.model_state import ModelState
from unified_trainer_jax.optimizer import Groups
from unified_trainer_jax.tensors import Tensors

_STEPS = 16
_SMALL_MODEL, _SMALL_BATCH = 2**21, 2**17
"""In bytes."""

Reading = tuple[list[float], StepResult, Counters]
"""The losses of some steps, and the result and the counters of the last, on the host."""


class _Burst:
    """Steps whose batches have one form. The loop that runs them is the same however many there are, so how a
    run falls into bursts changes no bit of it."""

    def __init__(self, form: Any, leaves: list[Array]) -> None:
        self.form, self.count = form, 0
        self.stacks = [np.zeros((_STEPS, *leaf.shape), leaf.dtype) for leaf in leaves]
        self.losses: jax.Array
        self.last: tuple[StepResult, Counters]


class _Loss:
    def __init__(self, engine: "MultiStepEngine", burst: _Burst) -> None:
        self._engine, self.burst, self.index = engine, burst, burst.count

    def __float__(self) -> float:
        return self._engine.request([StepResult(self, None)])()[0][0]


class _Settled:
    """An attribute that the steps which wait have to reach before anyone reads or replaces it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, engine: "MultiStepEngine", owner: type) -> Any:
        engine.settle()
        return vars(engine)[self._name]

    def __set__(self, engine: "MultiStepEngine", value: Any) -> None:
        engine.settle()
        vars(engine)[self._name] = value


class MultiStepEngine(JaxEngine):
    """A small step waits until its burst is full or something is read. Other steps start at once."""

    tensors: Any = _Settled()
    buffers: Any = _Settled()
    counters: Any = _Settled()
    _waiting: _Burst | None = None

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        is_small = sum(weight.nbytes for weight in self.tensors[WEIGHTS].values()) <= _SMALL_MODEL
        self.bursts = is_small and self._jit_compile and not self.mesh

    def use(self, parts: ModelState) -> None:
        self.settle()
        super().use(parts)
        self._burst = jax.jit(functools.partial(self._pure_burst), donate_argnums=(0, 1))
        self._traced: set[Any] = set()

    def step(self, step: Step) -> StepResult:
        if not self.bursts or len(step.batch.micro_batches) > 1:
            return super().step(step)
        args, kwargs, size = step.batch.micro_batches[0]
        leaves, structure = jax.tree.flatten((args, kwargs))
        if not all(type(leaf) is np.ndarray and leaf.nbytes <= _SMALL_BATCH for leaf in leaves):
            return super().step(step)
        form = structure, size, *((leaf.shape, leaf.dtype) for leaf in leaves)
        leaves.append(control_of(step, step.dropout_seeds[0]))
        if (burst := self._waiting) is None or burst.form != form:
            self.settle()
            burst = self._waiting = _Burst(form, leaves)
        for stack, leaf in zip(burst.stacks, leaves, strict=True):
            stack[burst.count] = leaf
        result = StepResult(_Loss(self, burst), None)
        burst.count += 1
        self.version += 1
        # A new form starts at once, so that an error in the loss names its own batch.
        if burst.count == _STEPS or form not in self._traced:
            self.settle()
            self._traced.add(form)
        return result

    def settle(self) -> None:
        if (burst := self._waiting) is None:
            return
        self._waiting, (structure, size, *_) = None, burst.form
        (*stacks, controls), burst.stacks = burst.stacks, []
        sizes: Any = np.full(_STEPS, size, np.int32)
        args, kwargs = structure.unflatten(stacks)
        batches = Call(args, kwargs, sizes)
        done = self._burst(self.tensors, self.counters, self.buffers, batches, controls, burst.count)
        self.tensors, self.counters, changed, burst.losses, burst.last = done
        self.buffers |= changed

    def request(self, results: Sequence[StepResult]) -> Callable[[], Reading]:
        """Starts what waits. The function reads these steps, which end with the latest, at any later time."""
        self.settle()
        losses = [result.loss for result in results]
        bursts = {id(loss.burst): loss.burst.losses for loss in losses if isinstance(loss, _Loss)}
        plain = [None if isinstance(loss, _Loss) else loss for loss in losses]
        last = losses[-1].burst.last if plain[-1] is None else (results[-1], self.counters)

        @functools.cache
        def read() -> Reading:
            of_bursts, of_others, (result, counters) = jax.device_get((bursts, plain, last))
            values = [
                float(of_bursts[id(loss.burst)][loss.index] if value is None else value)
                for loss, value in zip(losses, of_others, strict=True)
            ]
            return values, result, counters

        if plain[-1] is not None:
            read()  # The next step donates the counters.
        return read

    def _pure_burst(
        self,
        tensors: Groups,
        counters: Counters,
        buffers: Tensors,
        batches: Any,
        controls: jax.Array,
        count: jax.Array,
    ) -> Any:
        def row(index: Any) -> Any:
            return jax.tree.map(lambda stack: stack[index], (batches, controls))

        def body(index: jax.Array, carry: Any) -> Any:
            tensors, counters, changed, (losses, _) = carry
            *state, result = step(tensors, counters, buffers | changed, *row(index))
            return *state, (losses.at[index].set(result.loss), result)

        step = jax.jit(functools.partial(self._pure_step))  # So that the user's loss is traced only once
        _, _, changed, result = step.eval_shape(tensors, counters, buffers, *row(0))
        outcome = jnp.zeros(_STEPS, result.loss.dtype), jax.tree.map(jnp.zeros_like, result)
        start = tensors, counters, {name: buffers[name] for name in changed}, outcome
        tensors, counters, changed, (losses, result) = jax.lax.fori_loop(0, count, body, start)
        return tensors, counters, changed, losses, (result, jax.tree.map(jnp.copy, counters))

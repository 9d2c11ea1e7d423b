"""Steps a user's module with their optimizer, in place."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from mlx.utils import tree_map

from unified_trainer.config.schema import Precision
from unified_trainer.engine.protocol import LossOutput, StepResult
from unified_trainer.engine.update_rule import Counters, Scalar
from unified_trainer.engine.user_loss import Call, Loss
from unified_trainer.fit.learner import Learner, StepOptions, check_instance
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.trees import describe, map_leaves
from unified_trainer_mlx.backend import warn_of_slow_blas
from unified_trainer_mlx.compiling import compiled, put_back, snapshot, start_computing
from unified_trainer_mlx.memory import CacheKeeper, wire_memory
from unified_trainer_mlx.tensors import (
    ModuleState,
    Tensors,
    as_input,
    assign,
    flat,
    from_numpy,
    refuse_shared_arrays,
    spec_of,
)


class Sums(NamedTuple):
    """A step's totals over its batches so far, each times its fraction of the step's weight."""

    gradients: Any
    loss: mx.array
    fraction: Scalar
    buffers: Tensors
    """The buffers that the step has changed, as they were before it."""


class MlxLearner(Learner):
    backend = "mlx"
    from_host = staticmethod(from_numpy)

    def __init__(
        self, model: nn.Module, optimizer: optim.Optimizer, loss_fn: Callable[..., Any], options: StepOptions
    ) -> None:
        check_instance("model", model, nn.Module, "MLX")
        check_instance("optimizer", optimizer, optim.Optimizer, "MLX")
        self._compile_options = options.compile_options(("inputs", "outputs", "shapeless"))
        warn_of_slow_blas()
        wire_memory()
        refuse_shared_arrays(model)
        self.model, self.optimizer, self.loss = model, optimizer, Loss(loss_fn)
        self.options, self.rule = options, options.update_rule("fp32")
        self._counts = {"updates": mx.array(0)}
        self._cache = CacheKeeper()
        self._layers: list[nn.Module] = model.modules()
        self._built: dict[Any, tuple[Any, Callable[..., Any]]] = {}

    def prepare(self, precision: Precision) -> None:
        if precision != "fp32":
            raise InputError(
                f"`precision` is {precision}, but MLX has no autocast. Leave it out, and give the model its "
                "dtypes, as with `model.set_dtype(mx.bfloat16)`."
            )
        refuse_shared_arrays(self.model)
        self.write_counters(self.rule.initial_counters())

    def convert(self, batch: Any) -> Any:
        return map_leaves(as_input, batch)

    def seed(self, seed: int) -> None:
        mx.random.seed(seed)

    def random_seed(self) -> int:
        return int(mx.random.randint(0, 2**31 - 1))

    def step(self, call: Call) -> tuple[LossOutput, StepResult]:
        self._cache.see((*call.args, *call.kwargs.values()))
        mean, metrics, norm = self._compiled(self._step)(call.args, call.kwargs)
        self._start_computing(mean, metrics, norm)
        return _loss_output(mean, metrics, call), StepResult(mean, norm)

    def accumulate(self, call: Call, expected: float | None, sums: Sums | None) -> tuple[LossOutput, Sums]:
        self._cache.see((*call.args, *call.kwargs.values()))
        if sums is not None:
            start_computing(sums)  # Left lazy, all of a step's batches could be in memory at once.
        sizes = None if expected is None else mx.array([call.size, expected], mx.float32)
        add = self._compiled(self._accumulate)
        mean, metrics, more = add(call.args, call.kwargs, sizes, sums and tuple(sums))
        return _loss_output(mean, metrics, call), Sums(*more)

    def gradients(self, sums: Sums) -> tuple[Any, Sums]:
        divisor = self.rule.mean_divisor(self.rule.initial_counters(), sums.fraction)
        gradients = tree_map(lambda grad: (grad / divisor).astype(grad.dtype), sums.gradients)
        return gradients, Sums(gradients, sums.loss / sums.fraction, 1.0, sums.buffers)

    def update(self, sums: Sums, gradients: Any = None) -> StepResult:
        if gradients is None:
            loss, norm = self._compiled(self._update)(*sums)
        else:  # A hook may have changed anything, so nothing is compiled.
            loss, norm = self._update(gradients, *sums[1:])
        self._start_computing(loss, norm)
        return StepResult(loss, norm)

    def learning_rate(self) -> float:
        return float(self._optimizers()[0].state.get("learning_rate", 0))

    def read_counters(self) -> Counters:
        return self.rule.initial_counters()._replace(updates=int(self._counts["updates"]))

    def write_counters(self, counters: Counters) -> None:
        self._counts["updates"] = mx.array(counters.updates)

    def evaluate(self, call: Call) -> LossOutput:
        mean, metrics = self._compiled(self._mean_and_metrics)(call.args, call.kwargs)
        if self.options.sync != "none":
            start_computing(mean, metrics)
        return _loss_output(mean, metrics, call)

    def training_loss(self, call: Call) -> LossOutput:
        before = snapshot(self.model.state)
        mean, metrics = self._mean_and_metrics(call.args, call.kwargs)
        put_back(self.model.state, before)
        return _loss_output(mean, metrics, call)

    def are_weights_finite(self) -> bool:
        return all(mx.isfinite(weight).all() for weight in flat(self.model.trainable_parameters()).values())

    def end_epoch(self, monitor_value: float | None) -> None:
        self._layers = self.model.modules()
        if self.options.sync != "none":
            start_computing(self.model.state, self.optimizer.state, self._counts)
            mx.eval(self.model.state, self.optimizer.state)

    def tensor_state(self, **groups: Mapping[str, Any]) -> ModuleState:
        state = ModuleState(self.model, **{group: dict(tensors) for group, tensors in groups.items()})
        state.adopts_buffer_types = True
        return state

    def optimizer_kind(self) -> list[str]:
        return [type(optimizer).__name__ for optimizer in self._optimizers()]

    def state_dict(self) -> tuple[Any, dict[str, Any]]:
        """Return the optimizer's state, and the model's arrays whose names start with an underscore."""
        state = flat(self.model.state)
        extra = {name: x for name, x in state.items() if isinstance(x, mx.array) and "._" in f".{name}"}
        return self.optimizer.state, extra

    def load_state_dict(self, optimizer: Any, extra: dict[str, Any]) -> None:
        self.optimizer.state = optimizer
        layers = dict(self.model.named_modules())
        for path, array in extra.items():
            owner, _, name = path.rpartition(".")
            if owner in layers:
                setattr(layers[owner], name, array)

    def _optimizers(self) -> list[optim.Optimizer]:
        return getattr(self.optimizer, "optimizers", None) or [self.optimizer]

    def _start_computing(self, *results: Any) -> None:
        if self.options.sync == "step":  # The next batch is prepared meanwhile.
            start_computing(self.model.state, self.optimizer.state, self._counts, results)

    def _compiled(self, pure: Callable[..., Any]) -> Callable[..., Any]:
        """Return a method, compiled if the user asks for that.

        A compiled function keeps the modes, the frozen weights and the state's containers that it saw, so it
        is built again when one of them changes.
        """
        states = [optimizer.state for optimizer in self._optimizers()]
        seen = [(layer._training, *layer._no_grad) for layer in self._layers], [*map(id, states)]
        if pure not in self._built or self._built[pure][0] != seen:
            refuse_shared_arrays(self.model)
            self.optimizer.init(self.model.trainable_parameters())
            if self._compile_options is None:
                self._built[pure] = seen, pure
            else:
                updated = [*states, self._counts] if pure in (self._step, self._update) else []
                state = [self.model.state, *updated]
                self._built[pure] = seen, compiled(pure, state, **self._compile_options)
        return self._built[pure][1]

    def _mean_and_metrics(self, args: Any, kwargs: Any) -> tuple[mx.array, dict[str, mx.array]]:
        mean, metrics = self.loss.mean_and_metrics(self.model, Call(args, kwargs, 1))
        self.loss.to_output(mean, dict(metrics), 1)
        if not isinstance(mean, mx.array):
            raise TypeError(
                f"The loss must return an `mx.array`, but it gave {describe(mean)} of another kind."
            )
        return mean, {name: x if isinstance(x, mx.array) else mx.array(x) for name, x in metrics.items()}

    def _accumulate(self, args: Any, kwargs: Any, sizes: mx.array | None, sums: Any) -> Any:
        """Return a batch's mean and metrics, and the sums with it. `sizes` has its rows and the step's."""

        def objective(weights: Any) -> Any:
            self.model.update(weights)
            return self._mean_and_metrics(args, kwargs)

        weights, before = self.model.trainable_parameters(), flat(self.model.state)
        try:
            (mean, metrics), gradients = mx.value_and_grad(objective)(weights)
        finally:
            self.model.update(weights)
        now = flat(self.model.state)
        buffers = {name: old for name, old in before.items() if _is_replaced(old, now.get(name))}
        if sizes is None:
            fraction = (metrics["weight"] != 0).astype(mx.float32) if "weight" in metrics else 1.0
            return mean, metrics, (gradients, mean, fraction, buffers)
        fraction = metrics.get("weight", sizes[0]) / sizes[1]
        scaled = tree_map(lambda x: mx.where(fraction == 0, 0, x * fraction), [gradients, mean])
        if sums is None:
            return mean, metrics, (*scaled, fraction, buffers)
        return mean, metrics, (*tree_map(mx.add, list(sums[:3]), [*scaled, fraction]), buffers | sums[3])

    def _update(self, gradients: Any, loss: mx.array, fraction: Scalar, buffers: Tensors) -> Any:
        """Apply the summed gradients unless the step is to be skipped. Return its loss and their norm."""
        counters = self.rule.initial_counters()._replace(updates=self._counts["updates"])
        decision = self.rule.clip_and_check(mx, counters, loss=loss, fraction=fraction, norm=_norm(gradients))
        if isinstance(decision.divisor, mx.array):
            factor, weights = 1 / decision.divisor, self.model.trainable_parameters()
            gradients = tree_map(lambda grad, like: (grad * factor).astype(like.dtype), gradients, weights)

        def select(old: mx.array, new: mx.array) -> mx.array:
            return mx.where(decision.apply, new, old.astype(new.dtype)) if _is_replaced(old, new) else new

        now = flat(self.model.state) if buffers else {}
        assign(self.model, {name: select(old, now[name]) for name, old in buffers.items()})
        states = [optimizer.state for optimizer in self._optimizers()]
        weights, before = flat(self.model.trainable_parameters()), snapshot(states)
        self.optimizer.update(self.model, gradients)
        put_back(states, before, select)
        if self._compile_options is not None:
            weights = _depending_on_states(weights, states, decision.apply)
        now = flat(self.model.trainable_parameters())
        assign(self.model, {name: select(old, now[name]) for name, old in weights.items()})
        self._counts["updates"] = decision.counters.updates
        return decision.loss, decision.grad_norm

    def _step(self, args: Any, kwargs: Any) -> Any:
        mean, metrics, sums = self._accumulate(args, kwargs, None, None)
        return mean, metrics, self._update(*sums)[1]


def _loss_output(mean: mx.array, metrics: dict[str, mx.array], call: Call) -> LossOutput:
    return LossOutput(mean, metrics.pop("weight", call.size), metrics)


def _depending_on_states(weights: Tensors, states: list[Any], apply: mx.array) -> Tensors:
    """Return what each weight stays if the step is skipped, as an expression of its optimizer states.

    Where `apply` is true, the result is never used. The dependency is there for `mx.compile`, which fuses
    only what leads to one result: without it, each state's `where` would be a kernel of its own.
    """
    weights = dict(weights)
    for path, moment in (item for state in states for item in flat(state).items()):
        name = path.rpartition(".")[0]
        weight = weights.get(name)
        if weight is not None and isinstance(moment, mx.array) and spec_of(moment) == spec_of(weight):
            weights[name] = mx.where(apply, moment, weight)
    return weights


def _norm(gradients: Any) -> mx.array:
    """Return the L2 norm of all gradients, in fp32. Keeping the sums' axes spares an operation for each."""
    grads = (mx.abs(grad) if grad.dtype == mx.complex64 else grad for grad in flat(gradients).values())
    squares = (mx.square(grad.astype(mx.float32)).sum(keepdims=True) for grad in grads)
    return mx.sqrt(sum(squares, mx.array(0.0))).squeeze()


def _is_replaced(old: Any, new: Any) -> bool:
    """Return whether an array has given way to another of its shape, so that either could be kept."""
    are_arrays = isinstance(old, mx.array) and isinstance(new, mx.array)
    return are_arrays and new is not old and new.shape == old.shape

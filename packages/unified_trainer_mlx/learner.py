"""Steps a user's module with their optimizer, in place."""

from collections.abc import Callable, Mapping
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

from unified_trainer.dataflow.loss import Call, Loss
from unified_trainer.dataflow.trees import describe, map_leaves
from unified_trainer.engine.protocol import Array, Outcome
from unified_trainer.errors import check_choice
from unified_trainer.fit.learner import Learner, check_instance, check_step_options
from unified_trainer_mlx.backend import warn_of_slow_blas
from unified_trainer_mlx.compiling import compiled, put_back, snapshot, start_computing
from unified_trainer_mlx.memory import CacheKeeper
from unified_trainer_mlx.tensors import ModuleHolder, as_input, flat, from_numpy, refuse_shared_arrays


class MlxLearner(Learner):
    backend = "mlx"

    def __init__(
        self,
        model: nn.Module,
        optimizer: optim.Optimizer,
        loss_fn: Callable[..., Any],
        clip_grad_norm: float | None,
        compile: bool | Mapping[str, Any],
        sync: str,
    ) -> None:
        check_instance("model", model, nn.Module, "MLX")
        check_instance("optimizer", optimizer, optim.Optimizer, "MLX")
        check_step_options(clip_grad_norm, compile, sync)
        self._options = dict(compile) if isinstance(compile, Mapping) else {} if compile else None
        for key in self._options or ():
            check_choice("key of `compile`", key, ("inputs", "outputs", "shapeless"))
        warn_of_slow_blas()
        refuse_shared_arrays(model)
        self.model, self.optimizer, self.loss = model, optimizer, Loss(loss_fn)
        self._clip, self._sync = clip_grad_norm, sync
        self._cache = CacheKeeper()
        self._layers: list[nn.Module] = model.modules()
        self._built: dict[Any, tuple[Any, Callable[..., Any]]] = {}

    def convert(self, batch: Any) -> Any:
        return map_leaves(as_input, batch)

    def seed(self, seed: int) -> None:
        mx.random.seed(seed)

    def draw_seed(self) -> int:
        return int(mx.random.randint(0, 2**31 - 1))

    def step(self, call: Call) -> tuple[Outcome, mx.array | None]:
        self._cache.see((*call.args, *call.kwargs.values()))
        mean, metrics, norm = self._function(self._step)(call.args, call.kwargs)
        self._settle(mean, metrics)
        return Outcome(mean, metrics.pop("weight", call.size), metrics), norm[0] if norm else None

    def gradients(self, call: Call) -> tuple[Outcome, Any]:
        self._cache.see((*call.args, *call.kwargs.values()))
        mean, metrics, gradients = self._function(self._gradients)(call.args, call.kwargs)
        return Outcome(mean, metrics.pop("weight", call.size), metrics), gradients

    def update(self, outcome: Outcome, gradients: Any) -> mx.array | None:
        norm = self._update(gradients, outcome.weight if isinstance(outcome.weight, mx.array) else None)
        self._settle(outcome.mean, outcome.metrics)
        return norm[0] if norm else None

    def evaluate(self, call: Call) -> Outcome:
        mean, metrics = self._function(self._returned)(call.args, call.kwargs)
        if self._sync != "none":
            start_computing(mean, metrics)
        return Outcome(mean, metrics.pop("weight", call.size), metrics)

    def check_monitor(self, mode: str) -> None:
        """No optimizer of MLX reads the monitor."""

    def end_epoch(self, monitor_value: float) -> None:
        self._layers = self.model.modules()
        if self._sync != "none":
            start_computing(self.model.state, self.optimizer.state)
            mx.eval(self.model.state, self.optimizer.state)

    def holder(self, **groups: Mapping[str, Any]) -> ModuleHolder:
        holder = ModuleHolder(self.model, **{group: dict(tensors) for group, tensors in groups.items()})
        holder.adopts_buffer_types = True
        return holder

    def from_host(self, array: Array) -> mx.array:
        return from_numpy(array)

    def optimizer_kind(self) -> list[str]:
        return [type(one).__name__ for one in self._optimizers()]

    def optimizer_state(self) -> Any:
        return self.optimizer.state

    def load_optimizer_state(self, state: Any) -> None:
        self.optimizer.state = state

    def extra_state(self) -> dict[str, Any]:
        """The arrays whose names start with an underscore."""
        return {
            name: one
            for name, one in flat(self.model.state).items()
            if isinstance(one, mx.array) and "._" in f".{name}"
        }

    def load_extra_state(self, state: dict[str, Any]) -> None:
        layers = dict(self.model.named_modules())
        for path, array in state.items():
            owner, _, name = path.rpartition(".")
            if owner in layers:
                setattr(layers[owner], name, array)

    def _optimizers(self) -> list[optim.Optimizer]:
        return getattr(self.optimizer, "optimizers", None) or [self.optimizer]

    def _settle(self, *results: Any) -> None:
        if self._sync == "step":  # The next batch is prepared meanwhile.
            start_computing(self.model.state, self.optimizer.state, results)

    def _function(self, pure: Callable[..., Any]) -> Callable[..., Any]:
        """A compiled function keeps the modes, the frozen weights and the state's containers that it saw."""
        states = [one.state for one in self._optimizers()]
        seen = [(layer._training, *layer._no_grad) for layer in self._layers], [*map(id, states)]
        if pure not in self._built or self._built[pure][0] != seen:
            self.optimizer.init(self.model.trainable_parameters())
            if self._options is None:
                self._built[pure] = seen, pure
            else:
                state = [self.model.state, *(states if pure == self._step else ())]
                self._built[pure] = seen, compiled(pure, state, **self._options)
        return self._built[pure][1]

    def _returned(self, args: Any, kwargs: Any) -> tuple[mx.array, dict[str, mx.array]]:
        mean, metrics = self.loss.returned(self.model, Call(args, kwargs, 1))
        self.loss.outcome(mean, dict(metrics), 1)
        if not isinstance(mean, mx.array):
            raise TypeError(
                f"The loss must return an `mx.array`, but it gave {describe(mean)} of another kind."
            )
        return mean, {
            name: value if isinstance(value, mx.array) else mx.array(value) for name, value in metrics.items()
        }

    def _gradients(self, args: Any, kwargs: Any) -> tuple[mx.array, dict[str, mx.array], Any]:
        def objective(weights: Any) -> Any:
            self.model.update(weights)
            return self._returned(args, kwargs)

        weights = self.model.trainable_parameters()
        try:
            (mean, metrics), gradients = mx.value_and_grad(objective)(weights)
        finally:
            self.model.update(weights)
        return mean, metrics, gradients

    def _update(self, gradients: Any, weight: mx.array | None) -> list[mx.array]:
        """Returns the norm in a list, if there is one."""
        norm = []
        if self._clip is not None:
            gradients, total = optim.clip_grad_norm(gradients, self._clip)
            norm.append(total)
        state = [self.model.state, *(one.state for one in self._optimizers())]
        before = None if weight is None else snapshot(state)
        self.optimizer.update(self.model, gradients)
        if before:
            put_back(state, before, lambda old, new: mx.where(weight == 0, old, new))
        return norm

    def _step(self, args: Any, kwargs: Any) -> Any:
        mean, metrics, gradients = self._gradients(args, kwargs)
        return mean, metrics, self._update(gradients, metrics.get("weight"))

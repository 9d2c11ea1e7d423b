"""What `fit` needs of a framework: a user's own module and optimizer, stepped in place."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any, ClassVar, Protocol

from unified_trainer.config.schema import Precision
from unified_trainer.engine.protocol import Array, LossOutput, StepResult, TensorState
from unified_trainer.engine.update_rule import GROWTH_INTERVAL, INITIAL_LOSS_SCALE, Counters, UpdateRule
from unified_trainer.engine.user_loss import Call, Loss
from unified_trainer.utils.errors import InputError, check_choice


class Learner(Protocol):
    """A step that is not finite, or whose weight is zero, changes no weight, buffer or optimizer state."""

    backend: ClassVar[str]
    model: Any
    optimizer: Any
    loss: Loss

    @property
    def rule(self) -> UpdateRule: ...

    def prepare(self, precision: Precision) -> None:
        """Get ready for a run in this precision, with new counters."""

    def convert(self, batch: Any) -> Any:
        """Turn NumPy's leaves into the framework's."""

    def seed(self, seed: int) -> None:
        """Seed the framework's global generator."""

    def draw_seed(self) -> int: ...

    def step(self, call: Call) -> tuple[LossOutput, StepResult]:
        """Run `accumulate` and `update` in one, for a step of one batch."""

    def accumulate(self, call: Call, expected: float | None, sums: Any) -> tuple[LossOutput, Any]:
        """Add a batch's gradients to a step's sums, which are None at first.

        The batch counts by its weight over the `expected` total. That is None for a step of one batch.
        """

    def gradients(self, sums: Any) -> tuple[Any, Any]:
        """Return the gradients of the step's mean loss, for a hook, and the sums that go with those."""

    def update(self, sums: Any, gradients: Any = None) -> StepResult: ...

    def settle(self) -> None:
        """Bring what the host holds of the optimizer up to date, before anyone else sees it."""

    def learning_rate(self) -> float:
        """Return the rate of the latest step."""

    def read_counters(self) -> Counters: ...

    def write_counters(self, counters: Counters) -> None: ...

    def evaluate(self, call: Call) -> LossOutput: ...

    def try_out(self, call: Call) -> LossOutput:
        """Compute the loss as a step would, but change nothing."""

    def are_weights_finite(self) -> bool: ...

    def check_monitor(self, greater_is_better: bool) -> None:
        """Refuse a direction that the optimizer's scheduler does not share."""

    def end_epoch(self, monitor_value: float | None) -> None:
        """The value is None for an epoch that `max_steps` has cut short."""

    def holder(self, **groups: Mapping[str, Any]) -> TensorState:
        """Of the model as it is now, and of further tensors."""

    def from_host(self, array: Array) -> Any: ...

    def optimizer_kind(self) -> Any:
        """Plain values that must be equal for a saved state to fit."""

    def optimizer_state(self) -> Any: ...

    def load_optimizer_state(self, state: Any) -> None: ...

    def extra_state(self) -> dict[str, Any]:
        """What the model keeps besides its weights and buffers."""

    def load_extra_state(self, state: dict[str, Any]) -> None: ...


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def check_instance(name: str, value: Any, kind: type, framework: str) -> None:
    if not isinstance(value, kind):
        given = "a class" if isinstance(value, type) else f"a {type(value).__name__}"
        raise TypeError(f"`{name}` is {given}. Give an instance of {framework}'s `{kind.__name__}`.")


def check_step_options(clip_grad_norm: Any, compile: Any, sync: Any) -> None:
    if clip_grad_norm is not None and not (is_number(clip_grad_norm) and clip_grad_norm > 0):
        raise InputError(f"`clip_grad_norm` is {clip_grad_norm!r}. Give a number above 0, or None.")
    if not isinstance(compile, bool | Mapping):
        raise InputError(f"`compile` is {compile!r}. Give True, False or a mapping of its options.")
    check_choice("`sync`", sync, ("step", "epoch", "none"))


def rule_for(clip_grad_norm: float | None, precision: Precision) -> UpdateRule:
    """Return the update rule of `fit`. In fp16 it has a dynamic loss scale."""
    if precision == "fp16":
        return UpdateRule(clip_grad_norm, initial_scale=INITIAL_LOSS_SCALE, growth_interval=GROWTH_INTERVAL)
    return UpdateRule(clip_grad_norm)


def bare_step(learner: Learner, sync: str) -> Callable[..., Any]:
    """For a user's own loop."""
    if sync == "epoch":
        raise InputError("`sync` is 'epoch', but `train_step` knows of no epochs. Give 'step' or 'none'.")

    def step(*args: Any, **kwargs: Any) -> Any:
        call = Call(learner.convert(args), learner.convert(kwargs) if kwargs else kwargs, 1)
        return learner.step(call)[0].mean

    return step


def frozen_layers(model: Any) -> list[Any]:
    """Those that a user has put in eval mode, in a model that trains."""
    return [layer for layer in model.modules() if not layer.training] if model.training else []


@contextmanager
def in_mode(model: Any, *, training: bool) -> Iterator[None]:
    """Each layer gets its mode back. In a model that trains already, a layer that was frozen stays so."""
    before = [(layer, layer.training) for layer in model.modules()]
    if training and model.training:
        yield
        return
    model.train(training)
    try:
        yield
    finally:
        for layer, was in before:  # Parents come first.
            if layer.training != was:
                layer.train(was)

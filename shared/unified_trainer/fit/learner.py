"""What `fit` needs of a framework: a user's own module and optimizer, stepped in place."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any, ClassVar, Protocol

from unified_trainer.dataflow.loss import Call, Loss
from unified_trainer.engine.protocol import Array, Holder, Outcome
from unified_trainer.engine.update_rule import Scalar
from unified_trainer.errors import InputError, check_choice


class Learner(Protocol):
    """A step whose loss reports a weight of zero changes nothing. A norm is None unless it is clipped."""

    backend: ClassVar[str]
    model: Any
    optimizer: Any
    loss: Loss

    def convert(self, batch: Any) -> Any:
        """NumPy's leaves become the framework's."""

    def seed(self, seed: int) -> None:
        """Of the framework's global generator."""

    def draw_seed(self) -> int: ...

    def step(self, call: Call) -> tuple[Outcome, Scalar | None]:
        """`gradients` and `update` in one."""

    def gradients(self, call: Call) -> tuple[Outcome, Any]: ...

    def update(self, outcome: Outcome, gradients: Any) -> Scalar | None: ...

    def evaluate(self, call: Call) -> Outcome: ...

    def check_monitor(self, mode: str) -> None:
        """Before the first step."""

    def end_epoch(self, monitor_value: float) -> None: ...

    def holder(self, **groups: Mapping[str, Any]) -> Holder:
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


def bare_step(learner: Learner, sync: str) -> Callable[..., Any]:
    """For a user's own loop."""
    if sync == "epoch":
        raise InputError("`sync` is 'epoch', but `train_step` knows of no epochs. Give 'step' or 'none'.")

    def step(*args: Any, **kwargs: Any) -> Any:
        return learner.step(Call(learner.convert(args), learner.convert(kwargs) if kwargs else kwargs, 1))[
            0
        ].mean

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

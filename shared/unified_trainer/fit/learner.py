"""What `fit` needs of a framework: a user's own module and optimizer, stepped in place."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from unified_trainer.config.schema import Precision
from unified_trainer.engine.protocol import Array, LossOutput, StepResult, TensorState
from unified_trainer.engine.update_rule import GROWTH_INTERVAL, INITIAL_LOSS_SCALE, Counters, UpdateRule
from unified_trainer.engine.user_loss import Call, Loss
from unified_trainer.schema.checking import check_value
from unified_trainer.schema.types import StrictPositive
from unified_trainer.utils.errors import InputError, check_choice


class Learner(Protocol):
    """A user's module, optimizer and loss in one framework.

    `rule` decides on each step. One that is not finite, or whose weight is zero, changes no weight, buffer or
    optimizer state.
    """

    backend: ClassVar[str]
    model: Any
    optimizer: Any
    loss: Loss
    options: "StepOptions"
    rule: UpdateRule

    def prepare(self, precision: Precision) -> None:
        """Get ready for a run in this precision, with new counters."""

    def convert(self, batch: Any) -> Any:
        """Turn NumPy's leaves into the framework's."""

    def seed(self, seed: int) -> None:
        """Seed the framework's global generator."""

    def random_seed(self) -> int: ...

    def step(self, call: Call) -> tuple[LossOutput, StepResult]:
        """Run a step of one batch."""
        output, sums = self.accumulate(call, None, None)
        return output, self.update(sums)

    def accumulate(self, call: Call, expected: float | None, sums: Any) -> tuple[LossOutput, Any]:
        """Add a batch's gradients to a step's sums, which are None at first.

        The batch counts by its weight over the `expected` total. That is None for a step of one batch.
        """

    def gradients(self, sums: Any) -> tuple[Any, Any]:
        """Return the gradients of the step's mean loss, for a hook, and the sums that go with those."""

    def update(self, sums: Any, gradients: Any = None) -> StepResult: ...

    def synchronize(self) -> None:
        """Bring what the host holds of the optimizer up to date, before anyone else sees it."""
        return

    def learning_rate(self) -> float:
        """Return the learning rate of the latest step."""

    def read_counters(self) -> Counters: ...

    def write_counters(self, counters: Counters) -> None: ...

    def evaluate(self, call: Call) -> LossOutput: ...

    def training_loss(self, call: Call) -> LossOutput:
        """Compute the loss as a step would, but change nothing."""

    def are_weights_finite(self) -> bool: ...

    def check_monitor(self, greater_is_better: bool) -> None:
        """Refuse a direction that differs from that of the optimizer's scheduler."""
        return

    def end_epoch(self, monitor_value: float | None) -> None:
        """Finish an epoch. The monitor's value is None for one that `max_steps` has cut short."""

    def tensor_state(self, **groups: Mapping[str, Any]) -> TensorState:
        """Return access to the model's tensors as they are, and to further groups of tensors."""

    def from_host(self, array: Array) -> Any: ...

    def optimizer_kind(self) -> Any:
        """Return plain values that must be equal for a saved optimizer state to fit."""

    def state_dict(self) -> tuple[Any, dict[str, Any]]:
        """Return the optimizer's state, and what the model keeps besides its weights and buffers."""

    def load_state_dict(self, optimizer: Any, extra: dict[str, Any]) -> None: ...


@dataclass(frozen=True)
class StepOptions:
    """The checked arguments that `Trainer` and `train_step` take on every framework."""

    clip_grad_norm: float | None
    compile: bool | Mapping[str, Any]
    sync: str

    def __post_init__(self) -> None:
        check_value("clip_grad_norm", self.clip_grad_norm, StrictPositive | None)
        if not isinstance(self.compile, bool | Mapping):
            raise InputError(f"`compile` is {self.compile!r}. Give True, False or a mapping of its options.")
        check_choice("`sync`", self.sync, ("step", "epoch", "none"))

    def compile_options(self, known: Collection[str]) -> dict[str, Any] | None:
        """Return the arguments for the framework's compiler, or None if nothing is to be compiled."""
        if isinstance(self.compile, bool):
            return {} if self.compile else None
        for key in self.compile:
            check_choice("key of `compile`", key, known)
        return dict(self.compile)

    def update_rule(self, precision: Precision) -> UpdateRule:
        """Return the update rule of `fit`. In fp16 it has a dynamic loss scale."""
        clip = self.clip_grad_norm
        if precision == "fp16":
            return UpdateRule(clip, initial_scale=INITIAL_LOSS_SCALE, growth_interval=GROWTH_INTERVAL)
        return UpdateRule(clip)


def check_instance(name: str, value: Any, kind: type, framework: str) -> None:
    if not isinstance(value, kind):
        given = "a class" if isinstance(value, type) else f"a {type(value).__name__}"
        raise TypeError(f"`{name}` is {given}. Give an instance of {framework}'s `{kind.__name__}`.")


def build_train_step(learner: Learner) -> Callable[..., Any]:
    """Return a function that runs one step on the loss's arguments, for a user's own loop."""
    if learner.options.sync == "epoch":
        raise InputError("`sync` is 'epoch', but `train_step` knows of no epochs. Give 'step' or 'none'.")

    def step(*args: Any, **kwargs: Any) -> Any:
        call = Call(learner.convert(args), learner.convert(kwargs) if kwargs else kwargs, 1)
        return learner.step(call)[0].mean

    return step

"""The interface of an engine, which computes gradients and applies updates. The core decides the rest.

The loop hands a `Step` to a `Stepper`, and gets a `StepResult`. Checkpoints read and write a `TensorState`.
An `Engine` is both, and each backend has one for built-in language models and one for users' models.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from unified_trainer.engine.decoder import Decoder
from unified_trainer.engine.layout import TensorLayout
from unified_trainer.engine.objective import Objective
from unified_trainer.engine.update_rule import Counters, Scalar
from unified_trainer.utils.errors import BatchOrigin, add_context

Array = NDArray[Any]

Batch = Any
"""One micro-batch. For a user's loss, it is a `Call`, which holds the loss's arguments.

For a language model, it maps `input_ids` and already shifted `labels` to arrays of [rows, tokens]. Packed
rows also have `position_ids` and `segment_ids`. A batch for an `Objective` has fields of its own, with the
rows as their first axis.
"""

NO_TARGET = -100
"""The label of a token that does not count in the loss."""

WEIGHTS, BUFFERS, EMA = "weights", "buffers", "ema"
"""The groups of tensors: those that train, the rest of the model, and the moving average of the first.

Each slot of a config's optimizer is a group too; see `Recipe.slots`.
"""
OPTIMIZER = "optimizer"
"""The group for the state of an optimizer that a user made, in its framework's own terms."""


@dataclass(slots=True)
class StepBatch:
    """The data of one step."""

    micro_batches: Sequence[Batch]
    weight: float
    """The total weight that the loss is expected to report: for a language model, its target count.

    Engines divide by it early, to keep half-precision gradients in range, and correct for the true total. A
    rank without rows runs another's to stay in step, and its weight is infinite so that they count as 0.
    """
    position: Any = None
    """The data's position after this step, in the terms of the feed that gave it."""
    ends_epoch: bool = False
    origin: BatchOrigin | None = None
    """The origin of the first micro-batch, for an error in a user's loss."""
    tokens: int | None = None
    """The targets of all processes, if the weight counts something else."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """What the feed adds to the step's row in the log."""
    samples: Sequence[Mapping[str, Any]] = ()
    """Texts that the feed has sampled, which are logged with that row."""


class EpochEnd(NamedTuple):
    """The end of an epoch, from a feed that learns only after a step that it was the last."""

    position: Any
    is_empty: bool = False


class Step(NamedTuple):
    """One attempt at an update, counted from 1."""

    number: int
    batch: StepBatch
    learning_rate: float
    dropout_seeds: Sequence[int]
    """An unsigned 64-bit seed for each micro-batch."""


class LossOutput(NamedTuple):
    """The loss of one batch: a mean, the weight by which it counts among batches, and further metrics."""

    mean: Scalar
    weight: Scalar
    metrics: Mapping[str, Scalar] = {}
    """Further means, which count by the same weight. A language model's have the same names on all ranks."""


class StepResult(NamedTuple):
    """The numbers of one step. They stay on the device until they are read."""

    loss: Scalar
    grad_norm: Scalar
    """The norm of the gradients before clipping, and without the loss scale."""
    applied: Scalar = True
    metrics: Mapping[str, Scalar] = {}
    """The loss's metrics, averaged over micro-batches and ranks as it is."""


class TensorSlice(NamedTuple):
    """A rectangular block of a stored tensor, with the index of its first element."""

    start: tuple[int, ...]
    value: Array


class DrivenLoop(Protocol):
    """The training loop, as seen by whoever runs its steps: `Stepper.drive`, or Lightning."""

    @property
    def done(self) -> bool: ...

    def steps(self) -> Iterator[Step]:
        """Yield the steps to come. A driver must not read ahead, since a feed may sample from the model."""

    def after_step(self, step: Step, result: StepResult) -> None: ...


class Stepper(Protocol):
    """Something that runs training steps, which is all that the loop needs."""

    def step(self, step: Step) -> StepResult:
        """Start one step, without waiting for the device."""

    def drive(self, loop: DrivenLoop) -> None:
        """Run the loop's steps until it is done."""
        for step in loop.steps():
            try:
                result = self.step(step)
            except Exception as error:
                add_context(error, step.batch.origin)
                raise
            loop.after_step(step, result)
            if loop.done:
                break


class TensorState(Protocol):
    """Access to groups of tensors, one tensor at a time.

    `get` and `put` use the framework's native names and forms, and `read` and `write` the stored ones.
    """

    def layouts(self) -> Mapping[str, TensorLayout]:
        """Return the layout of each group."""

    def get(self, group: str, native_name: str) -> Array:
        """Return a copy of a native tensor."""

    def put(self, group: str, native_name: str, value: Array) -> None:
        """Replace a native tensor with a copy of `value`. It keeps its dtype."""

    def read(self, group: str, name: str) -> Array:
        return self.layouts()[group].gather(name, lambda native_name: self.get(group, native_name))

    def write(self, group: str, name: str, value: Array) -> None:
        for native_name, native_value in self.layouts()[group].scatter(name, value):
            self.put(group, native_name, native_value)

    def local_slice(self, group: str, name: str, device: int) -> TensorSlice | None:
        """Return a copy of what one of this process's devices is to save of a stored tensor.

        It is None if another device saves that part. No other process takes part in a sharded state's call.
        """
        if device:
            return None
        value = self.read(group, name)
        return TensorSlice((0,) * value.ndim, value)

    def rows(self, group: str, name: str) -> range | None:
        """Return the only rows of a stored tensor that `write` looks at, if it is sharded by rows."""
        return None


class Engine(Stepper, TensorState, Protocol):
    """A model with its loss and optimizer, on a device.

    The loss of a micro-batch is a mean with a weight. The engine adds up weight x gradient in fp32, and
    `UpdateRule.clip_and_check` tells it what to divide the sum by and whether to apply it.

    Where `Recipe.assignment` has several devices, `step` and `evaluate` take this process's rows and give the
    results of all, so every process must call them. The same holds for `get` on a sharded tensor.
    """

    def evaluate(self, batch: Batch) -> LossOutput:
        """Return the loss of a batch in evaluation mode."""

    def gradients(self, batch: Batch) -> dict[str, Array]:
        """Return the mean loss's gradient by parameter, as in a step without dropout. Update nothing.

        This and `outputs` are for `parity`, and only for an engine on one device.
        """

    def outputs(self, batch: Batch) -> dict[str, Array]:
        """Return the layers' outputs on the way to that gradient, in order."""

    def read_counters(self) -> Counters: ...

    def write_counters(self, counters: Counters) -> None:
        """Set the counters, and the optimizer's count of updates, which Adam's bias correction follows."""


class CustomEngine(Engine, Protocol):
    """An engine for a user's model."""

    def loss_and_gradients(self, batch: Batch, seed: int) -> tuple[float, Callable[[str], Array] | None]:
        """Return the loss in evaluation mode, and a function from a weight's native name to its gradient.

        It computes without autocast, and leaves the model and the framework's generator as they were.
        """


class LanguageEngine(Engine, Protocol):
    """An engine for a built-in language model. Its outputs are the embedding, each block and the logits."""

    def use_objective(self, objective: Objective, teacher: "LanguageEngine | None" = None) -> None:
        """Compute this loss on the batches that are `is_for_objective`. Call it before any of them.

        `teacher` is an engine of the same backend on one device, which holds its weights already. It gives
        each chunk's `teacher_logits`.
        """

    def token_values(self, batch: Batch) -> Array:
        """Return the objective's value for each of this process's targets in evaluation mode, on the host.

        It is fp32 [rows, tokens], and 0 elsewhere. Every process must call it, as for `evaluate`.
        """

    def logits(self, input_ids: Array) -> Array:
        """Return all logits of [rows, tokens] on the host, without a cache."""

    def decoder(self, rows: int) -> Decoder:
        """Return empty caches for so many sequences. The caller keeps each within the model's context.

        If the weights are sharded, every process must make the same calls of it.
        """

    def attention_path(self, batch: Batch) -> str | None:
        """Name in a word or two how a step would compute attention on this batch. None if it has none."""
        return None

"""What a backend does: it computes gradients and applies updates. The core decides everything else."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from unified_trainer.engine.update_rule import Counters, Scalar

Array = NDArray[Any]

Batch = Mapping[str, Array]
"""For a language model: `input_ids` and already shifted `labels`, both [rows, tokens]. Where a row holds
several documents, also `position_ids` and `segment_ids`."""

NO_TARGET = -100
"""The label of a token that does not count in the loss."""

WEIGHTS, EMA = "weights", "ema"
"""Two groups of tensors. Each slot of the optimizer is a group too; see `Recipe.slots`."""


@dataclass(frozen=True)
class Draw:
    """The data of one step."""

    micro_batches: Sequence[Batch]
    """All of the same shapes."""
    weight: float
    """The total weight that the loss is expected to report: for a language model, its targets. Engines
    divide by it early, to keep half-precision gradients in range, and correct for the true total."""
    position: Any = None
    """Where the data stands after this step, in the terms of the feed that gave it."""
    ends_pass: bool = False


@dataclass(frozen=True)
class Step:
    """One attempt at an update, counted from 1."""

    number: int
    draw: Draw
    learning_rate: float
    dropout_seeds: Sequence[int]
    """An unsigned 64-bit seed for each micro-batch."""


class StepResult(NamedTuple):
    """Stays on the device until it is read, and is valid until the next step."""

    loss: Scalar
    grad_norm: Scalar
    """Before clipping, and without the loss scale."""


class Driven(Protocol):
    """The loop, as the one who drives it sees it."""

    @property
    def done(self) -> bool: ...

    def steps(self) -> Iterator[Step]:
        """The steps to come. Taking one changes nothing, so a driver may read ahead."""

    def after_step(self, step: Step, result: StepResult) -> None: ...


class Engine(Protocol):
    """A model with its loss and optimizer, on a device.

    The loss of a micro-batch is a mean with a weight. The engine adds up weight x gradient in fp32, and
    `UpdateRule.judge` tells it what to divide the sum by and whether to apply it.
    """

    def step(self, step: Step) -> StepResult:
        """Start one step, without waiting for the device."""

    def drive(self, loop: Driven) -> None:
        """Run the loop's steps until it is done."""
        for step in loop.steps():
            loop.after_step(step, self.step(step))
            if loop.done:
                break

    def evaluate(self, batch: Batch) -> tuple[Scalar, Scalar]:
        """The mean loss without dropout, and its weight."""

    def gradients(self, batch: Batch) -> dict[str, Array]:
        """The gradient of the mean loss without dropout, by parameter. Nothing is updated."""

    def read(self, group: str, name: str) -> Array:
        """A copy of one tensor, in torch's layout."""

    def write(self, group: str, name: str, value: Array) -> None:
        """Replace one tensor with a copy of `value`, which is in torch's layout."""

    def read_counters(self) -> Counters: ...

    def write_counters(self, counters: Counters) -> None:
        """Also sets the optimizer's own count of updates, which Adam's bias correction follows."""


class LanguageEngine(Engine, Protocol):
    """An engine for a built-in language model."""

    def stages(self, batch: Batch) -> list[Array]:
        """The outputs of the embedding and of each block, then the logits, without dropout."""

    def logits(self, input_ids: Array, cache: Any = None) -> tuple[Array, Any]:
        """The logits of tokens that follow those in `cache`, and the cache to pass in next time.

        The caller keeps the total within the model's context length, if it has one.
        """

"""Detects that a run has diverged ("died"), as opposed to one bad batch or an adjusting loss scale."""

import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from unified_trainer.engine.protocol import Batch, LossOutput, Step, StepResult
from unified_trainer.engine.update_rule import Counters, UpdateRule

WINDOW = 40
"""A run has died if over half of this many consecutive steps have failed."""
LAST_STEPS = 5
"""A run has also died if it ends or pauses with this many failed steps in a row."""
_HIGHEST_LOSS = 100.0
"""The highest sound loss of a language model, in nats a token. A uniform guess among a million has 14."""


class Watched(Protocol):
    """The methods of an engine that `Health` needs."""

    def read_counters(self) -> Counters: ...

    def evaluate(self, batch: Batch) -> LossOutput: ...


@dataclass
class Health:
    """Follows which steps have failed. All processes see the same numbers, so they agree without talking.

    A step fails if its loss or gradient is not finite. A language model's also fails if its loss has
    exploded, or if an overflow has left it with a constant output, and so with a loss but no gradient.

    While all is well it waits for the device only around saves and after `most_unread` steps, and learns of
    the steps between from the count of updates. `read` gives the latest step's result and the counters, for
    an engine that does not have them at hand.
    """

    engine: Watched
    rule: UpdateRule
    first_step: int
    is_language_model: bool = False
    most_unread: int = 16
    read: Callable[[StepResult], tuple[StepResult, Counters]] | None = None

    def __post_init__(self) -> None:
        self.cause_of_death: str | None = None
        self.sound_step = -1
        """The last step whose weights are known to be sound."""
        self._step = self.first_step
        self._counters = self.engine.read_counters()
        self._unread: tuple[Step, StepResult] | None = None
        self._failures: deque[bool] = deque(maxlen=WINDOW)
        self._reads_next = True
        self._good_batch: Batch = None
        self._highest_loss = _HIGHEST_LOSS if self.is_language_model else math.inf
        self._failure = "the loss or the gradient was not finite"

    def stepped(self, step: Step, result: StepResult) -> None:
        self._unread = step, result
        if self._reads_next or step.number - self._step >= self.most_unread:
            self.check()

    def saving(self) -> None:
        """Check before a save, and again after the next step, which confirms it."""
        self.check()
        self._reads_next = True

    def check(self) -> None:
        """Wait for the latest step, and set `cause_of_death` if the run has died."""
        if self._unread is None or self.cause_of_death:
            return
        (step, result), self._unread = self._unread, None
        result, counters = self.read(result) if self.read else (result, self.engine.read_counters())
        loss, norm = float(result.loss), float(result.grad_norm)
        is_finite = math.isfinite(loss) and math.isfinite(norm)
        steps = step.number - self._step
        failed = max(int(not is_finite), steps - int(counters.updates - self._counters.updates))
        if self.rule.growth_interval and math.isfinite(loss):  # Overflows are how a dynamic scale adjusts.
            failed = max(0, failed - math.ceil(math.log2(max(1, self._counters.loss_scale))))
        if step.number == 1 and is_finite:  # A model may start out worse than that.
            self._highest_loss = max(self._highest_loss, 2 * loss)
        has_collapsed = self.is_language_model and norm == 0 and loss > 1
        is_ruined = has_collapsed or self._highest_loss < loss < math.inf
        if is_ruined:
            failed = max(1, failed)
            self._failure = f"the loss was over {self._highest_loss:g}, or the gradient zero or not finite"
        self._failures.extend([False] * (steps - failed) + [True] * failed)
        self._reads_next = is_ruined or (not is_finite and failed > 0)
        if not self._reads_next:
            self.sound_step, self._good_batch = step.number - 1, step.batch.micro_batches[0]
        self._step, self._counters = step.number, counters
        if math.isnan(norm) and not self.rule.skip_non_finite:
            self.cause_of_death = "a gradient was NaN, and with `skip_non_finite` off, so are the weights"
        else:
            self._count_failures(WINDOW)

    def check_before_replacing(self, *, are_weights_finite: bool) -> None:
        """Check the weights now, since a save that replaces the last one cannot await the next step."""
        self.check()
        is_suspect = not are_weights_finite or (self._failures and self._failures[-1])
        if is_suspect and not self.cause_of_death and self._fails_on_a_good_batch():
            self.cause_of_death = "the loss is no longer finite on a batch on which it was"

    def conclude(self, *, is_finished: bool) -> None:
        """Check the weights with which the run ends or pauses, since no further step will."""
        self.check()
        if self.cause_of_death or self._step == self.first_step:
            return
        streak = sum(itertools.takewhile(bool, reversed(self._failures)))
        if is_finished and not self._counters.updates:
            self.cause_of_death = f"it has learned nothing, since none of its {self._step} steps was finite"
        elif streak >= LAST_STEPS:
            self.cause_of_death = f"{self._failure} at each of its last {streak} steps"
        elif streak and self._fails_on_a_good_batch():
            self.cause_of_death = f"{self._failure} at its last step, and now is so on an earlier batch too"
        elif is_finished:
            self._count_failures(min(WINDOW, self._step))
        if not self.cause_of_death and streak <= 1:
            self.sound_step = self._step

    def _fails_on_a_good_batch(self) -> bool:
        if self._good_batch is None:
            return False
        loss = float(self.engine.evaluate(self._good_batch).mean)
        return not math.isfinite(loss) or loss > self._highest_loss

    def _count_failures(self, window: int) -> None:
        count = sum(self._failures)
        if 2 * count > window:
            self.cause_of_death = f"{self._failure} at {count} of its last {len(self._failures)} steps"

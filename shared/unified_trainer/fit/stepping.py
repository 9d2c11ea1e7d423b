"""The steps and the validation of `fit`, with their hooks."""

import math
from typing import Any

import numpy as np

from unified_trainer.dataflow import global_rng
from unified_trainer.dataflow.reduce import LossAccumulator, nan_if_none
from unified_trainer.dataflow.split import RawBatches, SplitOptions
from unified_trainer.engine.protocol import LossOutput, Step, Stepper, StepResult
from unified_trainer.engine.update_rule import Counters
from unified_trainer.engine.user_loss import Call
from unified_trainer.evaluation.losses import accumulate_losses
from unified_trainer.fit.hooks import Hooks
from unified_trainer.fit.learner import Learner
from unified_trainer.utils.errors import BatchOrigin
from unified_trainer.utils.modes import module_mode

_MAX_UNREAD = 64
"""The number of latest batches whose losses the host does not wait for."""


class FitEngine(Stepper):
    """The loop's engine for a learner. It keeps the losses of the running epoch."""

    def __init__(self, learner: Learner, hooks: Hooks) -> None:
        self.learner, self.hooks = learner, hooks
        self._losses = LossAccumulator()
        self._unread: list[LossOutput] = []
        self.step_losses: list[LossOutput] = []
        """The losses of the latest step's batches."""

    def step(self, step: Step) -> StepResult:
        self.learner.seed(step.dropout_seeds[0])
        result = self._step_with_hooks(step) if self.hooks else self._plain_step(step)
        self._unread += self.step_losses
        if len(self._unread) >= 2 * _MAX_UNREAD:
            self._read(len(self._unread) - _MAX_UNREAD)
        return result

    def _plain_step(self, step: Step) -> StepResult:
        calls = step.batch.micro_batches
        if len(calls) > 1:
            return self.learner.update(self._accumulate(step))
        output, result = self.learner.step(calls[0])
        self.step_losses = [output]
        return result

    def _accumulate(self, step: Step) -> Any:
        calls = step.batch.micro_batches
        expected = step.batch.weight if len(calls) > 1 else None
        sums, self.step_losses = None, []
        for index, (call, seed) in enumerate(zip(calls, step.dropout_seeds, strict=True)):
            if index:
                self.learner.seed(seed)
            output, sums = self.learner.accumulate(call, expected, sums)
            self.step_losses.append(output)
        return sums

    def _step_with_hooks(self, step: Step) -> StepResult:
        learner, first, origin = self.learner, step.batch.micro_batches[0], step.batch.origin
        assert origin is not None
        context = {"epoch": origin.epoch, "step": step.number, "args": first.args, "kwargs": first.kwargs}
        self.fire("before_step", **context)
        if "after_backward" in self.hooks or "after_step" in self.hooks:
            gradients, sums = learner.gradients(self._accumulate(step))
            loss = _mean_loss(self.step_losses)
            gradients = self.fire("after_backward", **context, loss=loss, grads=gradients)["grads"]
            result = learner.update(sums, gradients)
            norm = result.grad_norm
            norm = learner.convert(np.float64(norm)) if isinstance(norm, float) else norm
            self.fire("after_step", **context, loss=loss, grads=gradients, grad_norm=norm)
        else:
            result = self._plain_step(step)
        for index, output in enumerate(self.step_losses, origin.batch_index):
            self._fire_batch("after_batch", origin._replace(batch_index=index), output)
        return result

    def start_epoch(self) -> LossAccumulator:
        self._losses = LossAccumulator()
        return self._losses

    def epoch_losses(self) -> LossAccumulator:
        """Return the epoch's losses so far. A batch whose loss was not finite has no weight among them."""
        self._read(len(self._unread))
        return self._losses

    def _read(self, count: int) -> None:
        for mean, weight, metrics in self._unread[:count]:
            loss = float(mean)
            self._losses.add(LossOutput(loss, weight if math.isfinite(loss) else 0, metrics))
        del self._unread[:count]

    def read_counters(self) -> Counters:
        return self.learner.read_counters()

    def evaluate(self, batch: Call) -> LossOutput:
        """Score a training batch again, for `Health`. The loss need not work in eval mode."""
        return self.learner.training_loss(batch)

    def validate(self, batches: RawBatches, split: SplitOptions, seed: int | None = None) -> LossAccumulator:
        """Score batches in eval mode. Training gets the same random numbers afterwards as without it."""
        learner = self.learner

        def evaluate(call: Call, origin: BatchOrigin) -> LossOutput:
            output = learner.evaluate(call)
            self._fire_batch("after_validation_batch", origin, output)
            return output

        with global_rng.preserved(), module_mode(learner.model, training=False):
            if seed is not None:
                learner.seed(seed)
            return accumulate_losses(batches, split, evaluate, learner.convert)

    def fire(self, event: str, **context: Any) -> dict[str, Any]:
        """Call an event's hooks, and return the dict that they may have changed."""
        if event in self.hooks:
            self.learner.synchronize()
            context["model"] = self.learner.model
            for hook in self.hooks[event]:
                hook.fire(context)
        return context

    def _fire_batch(self, event: str, origin: BatchOrigin, output: LossOutput) -> None:
        if event in self.hooks:
            metrics = {name: float(value) for name, value in output.metrics.items()}
            where = {"epoch": origin.epoch, "batch_index": origin.batch_index}
            self.fire(event, **where, loss=output.mean, loss_value=float(output.mean), metrics=metrics)


def validation_metrics(losses: LossAccumulator, split: SplitOptions) -> dict[str, float]:
    """Return the loss, and then its metrics."""
    metrics = {name: mean for name, mean in losses.metrics().items() if name != "loss"}
    return {"loss": nan_if_none(losses.loss(split.reduce)), **metrics}


def _mean_loss(outputs: list[LossOutput]) -> Any:
    """Return a step's loss as the framework's scalar."""
    counted = [output for output in outputs if len(outputs) > 1 and output.weight] or outputs[:1]
    if len(counted) == 1:
        return counted[0].mean
    return sum(mean * weight for mean, weight, _ in counted) / sum(output.weight for output in counted)

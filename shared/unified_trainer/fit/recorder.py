"""Follows the epochs of `fit`: it logs their steps, validates after each, and keeps the report's rows."""

import itertools
import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from unified_trainer.dataflow.reduce import LossAccumulator, nan_if_none
from unified_trainer.dataflow.source import BatchSource
from unified_trainer.dataflow.split import RawBatches
from unified_trainer.engine.protocol import Step, StepResult
from unified_trainer.evaluation.losses import merge_metrics, with_eval_prefix
from unified_trainer.fit.feed import FitFeed
from unified_trainer.fit.hooks import Hooks
from unified_trainer.fit.monitor import Monitor
from unified_trainer.fit.options import FitOptions
from unified_trainer.fit.stepping import FitEngine, validation_metrics
from unified_trainer.loggers.recorder import RunRecorder
from unified_trainer.loop.bookkeeper import Bookkeeper
from unified_trainer.loop.plan import LoopState
from unified_trainer.utils.seeds import derive_seed
from unified_trainer.utils.signals import StopRequest

log = logging.getLogger(__name__)


class ValidationCutOff(Exception):
    """The signal that asks for a stop has killed the workers of the validation data."""


class FitRecorder(RunRecorder):
    """The loop's listener. It logs at each interval, and at the last step of an epoch."""

    loop: Bookkeeper
    _engine: FitEngine

    def __init__(self, engine: FitEngine, feed: FitFeed, options: FitOptions, monitor: Monitor) -> None:
        super().__init__(engine, engine.learner.backend)
        self._feed, self._options, self._monitor = feed, options, monitor
        self.stop_request = StopRequest()
        self.losses: list[float] = []
        self.rows: list[dict[str, Any]] = []
        self.row: dict[str, Any] = {}
        """The report's row for the latest epoch that has ended."""
        self.saved_epoch: int | None = None
        self._unlogged: tuple[Step, StepResult] | None = None
        self._is_first_step = True
        self._has_warned_of_the_monitor = False

    def begin(self, state: LoopState) -> None:
        self.after_last_step = state
        super().begin(state)

    def stepped(self, state: LoopState, step: Step, result: StepResult) -> None:
        self.after_last_step, self._unlogged = state, (step, result)
        super().stepped(state, step, result)
        if self._is_first_step:
            self._is_first_step = False
            self._check_metric_names(step)

    def _check_metric_names(self, step: Step) -> None:
        """Refuse a metric that a row could not hold and a wrong `val_<metric>`, long before either is due."""
        learner, validation = self._engine.learner, self._feed.validation
        metrics, monitored = self._engine.step_losses[0].metrics, self._monitor.loss_metric
        if self._options.output_dir:
            merge_metrics(self.training_row(step, 0, 0, learner.rule.initial_counters(), 1), metrics)
        # A loss may report a metric in eval mode alone.
        if monitored is not None and monitored not in metrics and validation and not validation.is_one_shot:
            batches = itertools.islice(validation.open(self._feed.epoch), 1)
            losses = FitEngine(learner, Hooks()).validate(batches, validation.split)
            self._monitor.check_reported(losses.metrics())

    def log(self, step: Step, result: StepResult) -> None:
        self._unlogged = None
        metrics = LossAccumulator(self._engine.step_losses).metrics() if self._options.output_dir else {}
        step = step._replace(learning_rate=self._engine.learner.learning_rate())
        super().log(step, result._replace(metrics=metrics))

    def epoch_ending(self) -> None:
        if self._unlogged:
            self.log(*self._unlogged)

    def evaluate(self, state: LoopState) -> dict[str, float]:
        """Validate, fill in the epoch's row, and return the monitor's value under its name."""
        learner, feed = self._engine.learner, self._feed
        learner.synchronize()
        train = self._engine.epoch_losses()
        validation, val_loss = self._validate()
        if self._options.keep_losses:
            self.losses += train.losses
        self.row = {
            "epoch": feed.epoch,
            "batches": len(train.losses),
            "epoch_loss": train.loss(feed.train.split.reduce),
            "val_loss": val_loss,
            "validation_batches": len(validation.losses),
        }
        metrics = {"metrics": train.metrics(), "val_metrics": validation.metrics()}
        losses = {"epoch_losses": train.losses, "validation_losses": validation.losses, "losses": self.losses}
        value = self._monitor_value(state, self.row | metrics | losses)
        self.row |= {"monitor_value": value} | {name: values for name, values in metrics.items() if values}
        best = self._monitor.no_best_yet()
        if state.best and not state.best.measures_like(best):  # Its first value has defined the monitor.
            learner.check_monitor(best.greater_is_better)
            self.loop.state = state._replace(best=replace(best, stale=state.best.stale))
        learner.end_epoch(None if state.position.row else nan_if_none(value))
        logged = validation_metrics(validation, feed.validation.split) if feed.validation else {}
        if self._monitor.is_computed:
            logged["monitor"] = nan_if_none(value)
        if logged and state.step:
            super().evaluated(state, with_eval_prefix(logged))
        return {best.metric: nan_if_none(value)}

    def _monitor_value(self, state: LoopState, epoch: dict[str, Any]) -> float | None:
        learner = self._engine.learner
        value = self._monitor.value(epoch | {"model": learner.model, "optimizer": learner.optimizer})
        if state.position.row and not self._feed.validation:
            return None  # The training loss of a partial epoch does not compare with that of a full one.
        if value is not None and not math.isfinite(value) and not self._has_warned_of_the_monitor:
            self._has_warned_of_the_monitor = True
            log.warning("The monitor is %s in epoch %d, so that cannot be the best.", value, epoch["epoch"])
        return value

    def _validate(self) -> tuple[LossAccumulator, float | None]:
        engine, source, epoch = self._engine, self._feed.validation, self._feed.epoch
        if source is None:
            return LossAccumulator(), None
        engine.fire("before_validation", epoch=epoch, monitor_name=self._monitor.name)
        seed = derive_seed(self._feed.seed, "validation", epoch)
        losses = engine.validate(self._validation_batches(source), source.split, seed)
        loss = losses.loss(source.split.reduce)
        engine.fire("after_validation", epoch=epoch, val_loss=loss, validation_batches=len(losses.losses))
        return losses, loss

    def _validation_batches(self, source: BatchSource) -> RawBatches:
        batches = source.open(self._feed.epoch)
        try:
            yield from batches
        except Exception as error:
            if self.stop_request():
                raise ValidationCutOff from error
            raise

    def evaluated(self, state: LoopState, metrics: Mapping[str, float]) -> None:
        assert state.best is not None
        self.row |= {"improved": self.loop.has_improved, "stale_epochs": state.best.stale}

    def epoch_ended(self, state: LoopState) -> None:
        self.rows.append(self.row)
        best_metric = state.best and state.best.value
        is_saved = self.saved_epoch == self._feed.epoch
        self._engine.fire("after_epoch", **self.row, best_metric=best_metric, checkpoint_saved=is_saved)

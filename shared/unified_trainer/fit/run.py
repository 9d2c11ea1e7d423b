"""One call of `fit`: its epochs, as the loop's feed, listener and saver."""

import itertools
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.data.order import Position
from unified_trainer.dataflow import global_rng
from unified_trainer.dataflow.epochs import EpochFeed
from unified_trainer.dataflow.reduce import LossAccumulator, or_nan
from unified_trainer.dataflow.source import BatchSource
from unified_trainer.dataflow.split import SplitOptions
from unified_trainer.engine.protocol import EpochEnd, Step, StepBatch, StepResult
from unified_trainer.evaluation.losses import named_for_rows
from unified_trainer.fit import saving
from unified_trainer.fit.folder import FitFolder
from unified_trainer.fit.hooks import Hooks
from unified_trainer.fit.learner import Learner, in_mode
from unified_trainer.fit.monitor import Monitor
from unified_trainer.fit.options import FitOptions
from unified_trainer.fit.output import FitRows, open_loggers
from unified_trainer.fit.policy import Policy
from unified_trainer.fit.report import Report, make_report
from unified_trainer.fit.shelf import Shelf, entries_of
from unified_trainer.fit.stepping import FitEngine, validation_metrics
from unified_trainer.loop.events import Listener
from unified_trainer.loop.health import Health
from unified_trainer.loop.loop import Loop, Saver
from unified_trainer.loop.plan import ENDLESS, LoopState, Plan
from unified_trainer.utils.errors import InputError, Interrupted, Origin, RunError
from unified_trainer.utils.seeds import derive_seed
from unified_trainer.utils.signals import StopRequest, stop_on_signals, until_cut_off

log = logging.getLogger(__name__)


class _ValidationCutOff(Exception):
    """The signal that asks for a stop has killed the workers of the validation data."""


class FitRun(Listener, Saver):
    """`source` is the checkpoint to go on from, and `options` have its settings already."""

    def __init__(
        self,
        learner: Learner,
        hooks: Hooks,
        options: FitOptions,
        policy: Policy,
        monitor: Monitor,
        shelf: Shelf | None,
        source: Checkpoint | None,
    ) -> None:
        self._learner, self._options, self._policy, self._monitor = learner, options, policy, monitor
        self._shelf, self._source = shelf, source
        self._engine, self._has_epoch_hook = FitEngine(learner, hooks), "before_epoch" in hooks
        learner.prepare(options.precision or "fp32")
        learner.check_monitor(monitor.no_best_yet().greater_is_better)
        if shelf:
            saving.check_storable(learner, options.metadata)
        self.losses: list[float] = []
        self.checkpoint: dict[str, Any] | None = None
        """The latest that was written or resumed, as a run bundle names it."""
        self.has_begun = False
        """Whether it has made room for itself, so that an earlier run's files are no longer current."""
        self._row: dict[str, Any] = {}
        self._rows: list[dict[str, Any]] = []
        self._health: Health | None = None
        self._request = StopRequest()
        self._has_warned_of_the_monitor = False
        self._stale_before = 0
        """The epochs without a new best, before the latest evaluation."""
        self._checks_monitor = monitor.metric_of_the_loss is not None

    def open_data(
        self, data: Any, splits: Mapping[str, SplitOptions], earlier: BatchSource | None
    ) -> BatchSource:
        """Check the data, and return its source. `earlier` is that of the trainer's last run."""
        options, source = self._options, self._source
        self._first_epoch = source.manifest.data.position.epoch if source else 0
        self._seed = self._learner.draw_seed() if options.seed is None else int(options.seed)
        passes = 1 if options.last_epoch is None else options.last_epoch - self._first_epoch

        def opened(data: Any, kind: str, name: str, *, strict: bool) -> BatchSource:
            opened = BatchSource(data, splits[kind], name, seed=self._seed, strict=strict)
            opened.refuse_reuse(passes, " With `strict_data_reuse=False`, it goes on where it stopped.")
            return opened

        strict, held_out = options.strict_data_reuse, options.validation_data
        train = opened(data, "train", "data", strict=strict and options.last_epoch is not None)
        if earlier and not source and (options.max_steps or splits["train"].has_limit):
            train.take_over(earlier)
        accumulation = options.gradient_accumulation_steps or 1
        self._passes = EpochFeed(train, self._learner.convert, accumulation=accumulation)
        self._validation = None
        if held_out is not None:
            self._validation = opened(held_out, "validation", "validation_data", strict=strict)
        return train

    def run(self, folder: FitFolder | None) -> Report:
        """Train. If there is a place to save, a signal saves after the step and raises `Interrupted`."""
        options, source = self._options, self._source
        self._folder = folder
        with ExitStack() as stack:
            if folder:
                stack.enter_context(folder.own())
            state = self._start()
            self._engine.fire(
                "before_fit",
                epochs=options.last_epoch,
                start_epoch=self._first_epoch,
                resume_from=source and str(source.path),
                best_metric=state.best and state.best.value,
                dataset_size=self._passes.source.length,
                validation_size=self._validation and self._validation.length,
            )
            if folder and self._shelf:
                self._shelf.moved |= folder.make_room(source)
            self.has_begun = True
            backend, last_step = self._learner.backend, self._last_step(state)
            opened = open_loggers(options, folder.path if folder else None, backend, source, last_step)
            loggers = [stack.enter_context(closing(logger)) for logger in opened]
            self._log = FitRows(self._engine, self._learner, loggers, has_files=folder is not None)
            if self._shelf:
                self._request = stack.enter_context(stop_on_signals())
                self._health = Health(self._engine, self._learner.rule, state.step, most_unread=256)
            stack.enter_context(in_mode(self._learner.model, training=True))
            stack.callback(self._learner.settle)
            state = self._run_loop(state, options.log_interval if loggers else None)
        if self._health and self._health.cause_of_death:
            kept = f" Its last checkpoint is {self.checkpoint['path']}." if self.checkpoint else ""
            raise RunError(
                f"The run has died by step {state.step}: {self._health.cause_of_death}.{kept} Check the loss "
                "and the data, or lower the learning rate."
            )
        if self._request.signal_number is not None:
            raise Interrupted(self._request.signal_number, state.step)
        skipped = state.step - self._learner.read_counters().updates
        return make_report(
            options, self._policy, self._monitor.name, source, state, self._rows, self.losses, skipped
        )

    def _start(self) -> LoopState:
        if self._shelf:
            self._shelf.check_first(self._first_epoch)
        if (source := self._source) is None:
            return LoopState(position=Position(), best=self._monitor.no_best_yet())
        starts_anew = self._loses_its_best(source)
        state, line = saving.resume(self._learner, source, self._monitor.no_best_yet())
        if starts_anew:
            self._monitor.start_anew()
            state = state._replace(best=self._monitor.no_best_yet())
        global_rng.restore(state.position.state["random"], self._passes.source.data)
        self._remember(source.path, line[-1])
        if self._shelf:
            self._shelf.line = line
        return state

    def _loses_its_best(self, source: Checkpoint) -> bool:
        """Return whether the run trains on without the function that gave its best."""
        options, policy = self._options, self._policy
        is_over = self._first_epoch >= (options.last_epoch or ENDLESS)
        if is_over or not saving.lacks_its_metric(source, self._monitor):
            return False
        problem = f"{source.path} monitored the value of a function"
        if options.patience is not None or policy.strategy == "best" or policy.keep_last_n is not None:
            raise InputError(f"{problem}. Give it as `metric` again.")
        log.warning("%s, but there is no `metric` now, so the best starts anew.", problem)
        return True

    def _last_step(self, state: LoopState) -> int | None:
        """Return the step at which the run will end, if that can be known."""
        options, source = self._options, self._passes.source
        lengths = [count for count in (source.length, source.split.fixed_limit) if count is not None]
        if (
            options.last_epoch is None
            or not lengths
            or (source.split.has_limit and source.split.fixed_limit is None)
        ):
            return options.max_steps
        accumulation = options.gradient_accumulation_steps or 1
        steps = math.ceil(min(lengths) / accumulation) * (options.last_epoch - self._first_epoch)
        return min(options.max_steps or ENDLESS, state.step + steps - state.position.row // accumulation)

    def _run_loop(self, state: LoopState, log_interval: int | None) -> LoopState:
        options, policy = self._options, self._policy
        plan = Plan(
            self._seed,
            log_interval=log_interval,
            eval_steps="epoch",
            save_steps=None if policy.strategy == "best" else "epoch",
            save_epochs=policy.every or 1,
            save_best=policy.strategy == "best",
            save_last=options.max_steps is not None and policy.strategy != "best",
            patience=options.patience,
            min_delta=options.min_delta,
        )
        self._loop = Loop(
            self._engine,
            until_cut_off(self._log.timing(self._feed(state)), self._request),
            plan,
            state,
            evaluate=self._end_epoch,
            saver=self if self._shelf else None,
            listener=self,
            stop_requested=self._request,
            health=self._health,
        )
        try:
            state = self._loop.run()
        except _ValidationCutOff:  # A resume validates again.
            if self._after_last_step.position.row:  # Or else the epoch had no batch.
                self.save(self._after_last_step)
            return self._after_last_step
        has_no_best = policy.strategy == "best" and state.best and state.best.value is None
        if self._shelf and has_no_best and self._rows and not self._saved:
            self.save(state)
        return state

    def _feed(self, start: LoopState) -> Iterator[StepBatch | EpochEnd]:
        options, position, source = self._options, start.position, self._source
        last_step = options.max_steps or ENDLESS
        owes_validation = source is not None and position.row and entries_of(source)[-1].get("interrupted")
        for epoch in range(position.epoch, ENDLESS if options.last_epoch is None else options.last_epoch):
            if self._loop.state.step >= last_step and not owes_validation:
                return
            for item in self._up_to(last_step, self._begin_epoch(epoch, position)):
                is_unbounded = isinstance(item, EpochEnd) and options.last_epoch is None
                if is_unbounded and self._passes.has_run_dry(self._loop.state.step, start.step):
                    return
                if isinstance(item, EpochEnd):
                    self._log.log_last_step()
                yield item
            position, owes_validation = Position(), False

    def _begin_epoch(self, epoch: int, position: Position) -> Position:
        """Fire the epoch's hook, and return where its pass starts."""
        self._epoch, self._saved, tally = epoch, False, self._engine.start_epoch()
        self._learner.seed(derive_seed(self._seed, "epoch", epoch))
        self._engine.fire("before_epoch", epoch=epoch)
        saved = dict(position.state or {})
        if self._source and position.row:
            if self._has_epoch_hook:  # The checkpoint holds its changes to the weights and the rate.
                saving.resume(
                    self._learner, self._source, saving.best_of(self._source) or self._monitor.no_best_yet()
                )
            tally.load_state(saved.pop("tally"))
            return replace(position, state=saved)
        # The generators have been restored and seeded already, and a hook may have drawn from them.
        saved = {key: saved[key] for key in ("taken", "opened", "iterator") if key in saved}
        return Position(epoch, 0, saved or None)

    def _up_to(self, last_step: int, position: Position) -> Iterator[StepBatch | EpochEnd]:
        """Yield a pass. The last step ends it early, at a position from which a resume goes on."""
        items = self._passes.one(position)
        while self._loop.state.step < last_step or position.row == self._passes.length():
            yield (item := next(items))
            if isinstance(item, EpochEnd):
                return
            position = item.position
        yield EpochEnd(position)

    def begin(self, state: LoopState) -> None:
        self._after_last_step = state
        self._log.begin(state)

    def stepped(self, state: LoopState, step: Step, result: StepResult) -> None:
        self._after_last_step = state
        self._log.stepped(state, step, result)
        if self._checks_monitor:
            self._check_monitor(step)

    def _check_monitor(self, step: Step) -> None:
        """Refuse a wrong `val_<metric>` after the first step. A loss may report it in eval mode alone."""
        self._checks_monitor = False
        if self._monitor.metric_of_the_loss not in self._engine.outcomes[0].metrics:
            assert self._validation is not None
            if not self._validation.is_one_shot:
                batches = itertools.islice(self._validation.open(self._epoch).batches, 1)
                tally = FitEngine(self._learner, Hooks()).validate(batches, self._validation.split, None)
                self._monitor.check_reported(tally.metrics())

    def log(self, step: Step, result: StepResult) -> None:
        self._log.log(step, result)

    def lap(self) -> float:
        return self._log.lap()

    def off_the_clock(self) -> AbstractContextManager[None]:
        return self._log.off_the_clock()

    def _end_epoch(self, state: LoopState) -> dict[str, float]:
        """Validate, and return the monitor's value under its name."""
        self._learner.settle()
        learner, monitor, train = self._learner, self._monitor, self._engine.tally()
        held_out, val_loss = self._validate()
        self.losses += train.losses if self._options.keep_losses else ()
        self._row = {
            "epoch": self._epoch,
            "batches": len(train.losses),
            "epoch_loss": train.loss(self._passes.source.split.reduce),
            "val_loss": val_loss,
            "validation_batches": len(held_out.losses),
        }
        metrics = {"metrics": train.metrics(), "val_metrics": held_out.metrics()}
        losses = {"epoch_losses": train.losses, "validation_losses": held_out.losses, "losses": self.losses}
        parts = {"model": learner.model, "optimizer": learner.optimizer}
        value = monitor.value(self._row | metrics | losses | parts)
        self._stale_before = state.best.stale if state.best else 0
        if state.position.row and not self._validation:  # A part of an epoch does not compare with the whole.
            value = None
        elif value is not None and not math.isfinite(value) and not self._has_warned_of_the_monitor:
            self._has_warned_of_the_monitor = True
            log.warning("The monitor is %s in epoch %d, so that cannot be the best.", value, self._epoch)
        self._row |= {"monitor_value": value} | {name: values for name, values in metrics.items() if values}
        best = monitor.no_best_yet()
        if state.best and not state.best.measures_like(best):  # Its first value has settled the monitor.
            learner.check_monitor(best.greater_is_better)
            self._loop.state = state._replace(best=replace(best, stale=state.best.stale))
        learner.end_epoch(None if state.position.row else or_nan(value))
        logged = validation_metrics(held_out, self._validation.split) if self._validation else {}
        if monitor.is_computed:
            logged["monitor"] = or_nan(value)
        if logged and state.step:
            self._log.evaluated(state, named_for_rows(logged))
        return {best.metric: or_nan(value)}

    def _validate(self) -> tuple[LossAccumulator, float | None]:
        source, epoch = self._validation, self._epoch
        if source is None:
            return LossAccumulator(), None
        self._engine.fire("before_validation", epoch=epoch, monitor_name=self._monitor.name)
        seed = derive_seed(self._seed, "validation", epoch)
        tally = self._engine.validate(self._unless_cut_off(source), source.split, seed)
        loss = tally.loss(source.split.reduce)
        self._engine.fire(
            "after_validation", epoch=epoch, val_loss=loss, validation_batches=len(tally.losses)
        )
        return tally, loss

    def _unless_cut_off(self, source: BatchSource) -> Iterator[tuple[Any, Origin]]:
        batches = source.open(self._epoch).batches
        try:
            yield from batches
        except Exception as error:
            if self._request():
                raise _ValidationCutOff from error
            raise

    def evaluated(self, state: LoopState, metrics: Mapping[str, float]) -> None:
        assert state.best is not None
        best = state.best
        if state.position.row and best.stale:  # A part of an epoch uses up no patience.
            best = replace(best, stale=self._stale_before)
            self._loop.state = state._replace(best=best)
        self._row |= {"improved": state.best.improved, "stale_epochs": best.stale}

    def saving(self) -> None:
        self._log.saving()

    def save(self, state: LoopState) -> None:
        assert self._shelf is not None and self._health is not None and state.best is not None
        self._learner.settle()
        self._health.check_before_replacing(are_weights_finite=self._learner.are_weights_finite())
        if self._health.cause_of_death:
            return
        position, row, source = self._passes.pinned(state.position), self._row, self._passes.source
        is_interrupted = bool(position.row) and state.evaluated != state.step
        if position.row:
            tally = self._engine.tally()
            now = {"tally": tally.state(), "random_now": global_rng.capture(source.data)}
            position = replace(position, state={**now, **position.state})
        if is_interrupted:
            row = {"epoch": position.epoch, "improved": False, "monitor_value": None}
            row["epoch_loss"] = tally.loss(source.split.reduce)
        values = {key: row[key] for key in ("epoch", "improved")} | {"next_epoch": row["epoch"] + 1}
        values |= {"monitor": or_nan(row["monitor_value"]), "monitor_name": self._monitor.name}
        keeps_only_best = self._policy.strategy == "best"
        spares_the_best = keeps_only_best and not row["improved"]
        spares_the_best &= is_interrupted or state.best.value is not None
        if is_interrupted or spares_the_best:
            values |= {"interrupted": True, "aside": spares_the_best}
        path, line = self._shelf.place(values | {"epoch_loss": or_nan(row["epoch_loss"]), "step": state.step})
        options = replace(self._options, seed=self._seed)
        best, state = state.best, state._replace(position=position)
        for_a_resume = {
            "needs_metric": self._monitor.needs_function,
            "log": self._folder and self._folder.log_identity(),
        }
        saving.save(self._learner, path, state, options, line, for_a_resume, prefers_best=keeps_only_best)
        self._shelf.line, self._saved = line, True
        self._shelf.prune(best, self._policy.keep_last_n)
        self._remember(path, line[-1])
        about = {key: row[key] for key in ("epoch", "monitor_value", "improved")}
        self._engine.fire("checkpoint", path=str(path), **about)

    def _remember(self, path: Path, entry: Mapping[str, Any]) -> None:
        self.checkpoint = {
            "path": str(path.resolve()),
            "epoch": entry["epoch"],
            "monitor_value": entry["monitor"],
        }

    def check(self) -> None:
        """No save of `fit` goes on in the background."""

    wait = check

    def passed(self, state: LoopState) -> None:
        self._rows.append(self._row)
        best_metric = state.best and state.best.value
        self._engine.fire("after_epoch", **self._row, best_metric=best_metric, checkpoint_saved=self._saved)

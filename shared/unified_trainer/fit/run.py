"""Orders the work of one call of `fit`."""

from contextlib import ExitStack
from typing import Any

from unified_trainer.checkpoint.ledger import entries_of
from unified_trainer.config.schema import WandbConfig
from unified_trainer.data.order import Position
from unified_trainer.dataflow import global_rng
from unified_trainer.fit import resuming
from unified_trainer.fit.bundle import json_safe
from unified_trainer.fit.call import FitCall
from unified_trainer.fit.epochs import FitRecorder, ValidationCutOff
from unified_trainer.fit.feed import FitFeed
from unified_trainer.fit.locations import FitCheckpoints
from unified_trainer.fit.report import Report, make_report
from unified_trainer.fit.saving import FitSaver
from unified_trainer.loggers.factory import open_loggers, wandb_run
from unified_trainer.loggers.starts import record_start
from unified_trainer.loop.health import Health
from unified_trainer.loop.loop import Loop
from unified_trainer.loop.plan import LoopState, Plan
from unified_trainer.utils.console import shows_progress
from unified_trainer.utils.errors import Interrupted, RunError
from unified_trainer.utils.modes import module_mode
from unified_trainer.utils.signals import stop_on_signals, until_stopped


class FitRun:
    """One call of `fit`. `checkpoints` is None if the call names nowhere to save."""

    def __init__(self, call: FitCall, feed: FitFeed, checkpoints: FitCheckpoints | None) -> None:
        self._call, self._feed, self._checkpoints = call, feed, checkpoints
        self._saver: FitSaver | None = None
        self.recorder = FitRecorder(call, feed)
        self.has_begun = False
        """True once it has made room for itself, so that an earlier run's files are no longer current."""

    @property
    def checkpoint(self) -> dict[str, Any] | None:
        """The latest checkpoint that was written or resumed, as a run bundle names it."""
        if self._saver and self._saver.latest:
            path, entry = self._saver.latest
        elif source := self._call.source:
            path, entry = source.path, entries_of(source)[-1]
        else:
            return None
        return {"path": str(path.resolve()), "epoch": entry["epoch"], "monitor_value": entry["monitor"]}

    def run(self) -> Report:
        """Train. If the run saves, a signal saves after the step and raises `Interrupted`."""
        call, recorder, health = self._call, self.recorder, None
        with ExitStack() as stack:
            if call.folder:
                stack.enter_context(call.folder.lock())
            state = self._start()
            if call.folder and self._checkpoints:
                self._checkpoints.store.moved |= call.folder.make_room(call.source)
            self.has_begun = True
            self._open_logs(stack, state)
            if self._checkpoints:
                recorder.stop_request = stack.enter_context(stop_on_signals())
                health = Health(call.engine, call.learner.rule, state.step, most_unread=256)
                self._saver = FitSaver(self._checkpoints, call, self._feed, recorder, health)
            stack.enter_context(module_mode(call.learner.model, training=True))
            stack.callback(call.learner.synchronize)
            state = self._run_loop(state, health)
        if health and health.cause_of_death:
            kept = f" Its last checkpoint is {self.checkpoint['path']}." if self.checkpoint else ""
            raise RunError(
                f"The run has died by step {state.step}: {health.cause_of_death}.{kept} Check the loss and "
                "the data, or lower the learning rate."
            )
        if recorder.stop_request.signal_number is not None:
            raise Interrupted(recorder.stop_request.signal_number, state.step)
        return make_report(call, state, recorder.rows, recorder.losses)

    def _start(self) -> LoopState:
        """Load the checkpoint, if there is one, fire `before_fit`, and return where the run stands."""
        call, feed, source = self._call, self._feed, self._call.source
        if self._checkpoints:
            self._checkpoints.store.check_first_save(call.first_epoch)
        state = LoopState(position=Position(), best=call.monitor.no_best_yet())
        if source:
            best = resuming.best_to_continue(call, source)
            resuming.load_state(call.learner, source)
            step, position = source.manifest.step, source.manifest.data.position
            state = LoopState(step, position, best, evaluated=None if position.row else step)
            global_rng.restore(position.state["random"], feed.train.data)
            if self._checkpoints:
                self._checkpoints.store.entries = entries_of(source)
        call.engine.fire(
            "before_fit",
            epochs=call.options.last_epoch,
            start_epoch=call.first_epoch,
            resume_from=source and str(source.path),
            best_metric=state.best and state.best.value,
            dataset_size=feed.train.length,
            validation_size=feed.validation and feed.validation.length,
        )
        return state

    def _open_logs(self, stack: ExitStack, state: LoopState) -> None:
        call, options, backend = self._call, self._call.options, self._call.learner.backend
        folder, wandb = call.folder.path if call.folder else None, {}
        if folder:
            last_backend = call.source.manifest.backend if call.source else None
            record_start(folder, state.step, backend, devices=1, after=last_backend)
            settings = json_safe(vars(options) | {"validation_data": None, "resume_from": None})
            wandb = wandb_run(folder, state.step, backend, WandbConfig(), settings)
        progress = (self._feed.last_step(state), "rows") if shows_progress(options.progress) else None
        loggers = open_loggers(folder, state.step, options.logger_names, wandb=wandb, progress=progress)
        self.recorder.loggers = stack.enter_context(loggers)

    def _run_loop(self, state: LoopState, health: Health | None) -> LoopState:
        options, policy = self._call.options, self._call.policy
        recorder, saver = self.recorder, self._saver
        saves_only_best = policy.strategy == "best"
        plan = Plan(
            self._feed.seed,
            log_interval=options.log_interval if recorder.loggers else None,
            eval_steps="epoch",
            save_steps=None if saves_only_best else "epoch",
            save_epochs=policy.every or 1,
            save_best=saves_only_best,
            save_last=options.max_steps is not None and not saves_only_best,
            patience=options.patience,
            min_delta=options.min_delta,
        )
        recorder.loop = loop = Loop(
            self._call.engine,
            until_stopped(recorder.timed(self._feed.items(state)), recorder.stop_request),
            plan,
            state,
            evaluate=recorder.evaluate,
            save=saver.save if saver else None,
            listener=recorder,
            stop_requested=recorder.stop_request,
            health=health,
        )
        try:
            state = loop.run()
        except ValidationCutOff:  # A resume validates again.
            state = recorder.after_last_step
            if saver and state.position.row:  # Or else the epoch had no batch.
                saver.save(state)
            return state
        has_no_best = saves_only_best and state.best and state.best.value is None
        if saver and has_no_best and recorder.rows and recorder.saved_epoch != self._feed.epoch:
            saver.save(state)
        return state

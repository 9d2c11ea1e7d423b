"""Orders the work of one call of `fit`: it resumes, opens the logs, runs the loop, saves and reports."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.ledger import FIT, Entry, entries_of
from unified_trainer.checkpoint.manifest import DataPosition, RunState, TrainerRecord
from unified_trainer.config.schema import WandbConfig
from unified_trainer.data.order import Position
from unified_trainer.dataflow import global_rng
from unified_trainer.dataflow.reduce import nan_if_none
from unified_trainer.engine.protocol import BUFFERS, OPTIMIZER, WEIGHTS
from unified_trainer.fit.feed import FitFeed
from unified_trainer.fit.locations import FitFolder, Manager, check_replaceable
from unified_trainer.fit.monitor import Monitor
from unified_trainer.fit.options import ArtifactPolicy, FitOptions
from unified_trainer.fit.recorder import FitRecorder, ValidationCutOff
from unified_trainer.fit.report import Report, json_safe
from unified_trainer.fit.saving import load_state, state_to_store
from unified_trainer.fit.stepping import FitEngine
from unified_trainer.loggers.factory import open_loggers, wandb_run
from unified_trainer.loggers.starts import record_start
from unified_trainer.loop.health import Health
from unified_trainer.loop.loop import Loop
from unified_trainer.loop.plan import ENDLESS, LoopState, Plan
from unified_trainer.plugins.backends import find_backend
from unified_trainer.utils.console import shows_progress
from unified_trainer.utils.errors import Interrupted, RunError
from unified_trainer.utils.modes import module_mode
from unified_trainer.utils.signals import stop_on_signals, until_stopped


@dataclass
class FitRun:
    """One call of `fit`, with its arguments resolved."""

    engine: FitEngine
    feed: FitFeed
    options: FitOptions
    policy: ArtifactPolicy
    monitor: Monitor
    folder: FitFolder | None
    checkpoints: Manager | None
    """The manager, if the call names somewhere to save."""
    source: Checkpoint | None
    """The checkpoint to go on from, whose settings are in `options` already."""

    def __post_init__(self) -> None:
        self.recorder = FitRecorder(self.engine, self.feed, self.options, self.monitor)
        self.latest: dict[str, Any] | None = None
        """The latest checkpoint that was written or resumed, as a run bundle names it."""
        self.has_begun = False
        """True once it has made room for itself, so that an earlier run's files are no longer current."""
        self._health: Health | None = None

    def run(self) -> Report:
        """Train. If the run saves, a signal saves after the step and raises `Interrupted`."""
        learner, recorder = self.engine.learner, self.recorder
        with ExitStack() as stack:
            if self.folder:
                stack.enter_context(self.folder.lock())
            state = self._start()
            if self.folder and self.checkpoints:
                self.checkpoints.store.moved |= self.folder.make_room(self.source)
            self.has_begun = True
            self._open_logs(stack, state)
            if self.checkpoints:
                recorder.stop_request = stack.enter_context(stop_on_signals())
                self._health = Health(self.engine, learner.rule, state.step, most_unread=256)
            stack.enter_context(module_mode(learner.model, training=True))
            stack.callback(learner.synchronize)
            state = self._run_loop(state)
        if self._health and self._health.cause_of_death:
            kept = f" Its last checkpoint is {self.latest['path']}." if self.latest else ""
            raise RunError(
                f"The run has died by step {state.step}: {self._health.cause_of_death}.{kept} Check the loss "
                "and the data, or lower the learning rate."
            )
        if recorder.stop_request.signal_number is not None:
            raise Interrupted(recorder.stop_request.signal_number, state.step)
        return self._report(state)

    def _start(self) -> LoopState:
        """Load the checkpoint, if there is one, fire `before_fit`, and return where the run stands."""
        feed, source = self.feed, self.source
        if self.checkpoints:
            self.checkpoints.store.check_first_save(feed.first_epoch)
        state = self._resume(source) if source else LoopState(0, Position(), self.monitor.no_best_yet())
        self.engine.fire(
            "before_fit",
            epochs=self.options.last_epoch,
            start_epoch=feed.first_epoch,
            resume_from=source and str(source.path),
            best_metric=state.best and state.best.value,
            dataset_size=feed.train.length,
            validation_size=feed.validation and feed.validation.length,
        )
        return state

    def _resume(self, source: Checkpoint) -> LoopState:
        options, policy = self.options, self.policy
        has_epochs_left = self.feed.first_epoch < (options.last_epoch or ENDLESS)
        uses_best = options.patience is not None or policy.strategy == "best" or bool(policy.keep_last_n)
        best = self.monitor.best_to_continue(source, has_epochs_left=has_epochs_left, is_required=uses_best)
        load_state(self.engine.learner, source)
        step, position, entries = source.manifest.step, source.manifest.data.position, entries_of(source)
        global_rng.restore(position.state["random"], self.feed.train.data)
        self._note_latest(source.path.resolve(), entries[-1])
        if self.checkpoints:
            self.checkpoints.store.entries = entries
        return LoopState(step, position, best, evaluated=None if position.row else step)

    def _note_latest(self, path: Path, entry: Entry) -> None:
        self.latest = {"path": str(path), "epoch": entry["epoch"], "monitor_value": entry["monitor"]}

    def _open_logs(self, stack: ExitStack, state: LoopState) -> None:
        options, backend = self.options, self.engine.learner.backend
        folder = self.folder.path if self.folder else None
        wandb = {}
        if folder:
            last_backend = self.source.manifest.backend if self.source else None
            record_start(folder, state.step, backend, devices=1, after=last_backend)
            settings = json_safe(vars(options) | {"validation_data": None, "resume_from": None})
            wandb = wandb_run(folder, state.step, backend, WandbConfig(), settings)
        progress = (self.feed.last_step(state), "rows") if shows_progress(options.progress) else None
        loggers = open_loggers(folder, state.step, options.logger_names, wandb=wandb, progress=progress)
        self.recorder.loggers = stack.enter_context(loggers)

    def _run_loop(self, state: LoopState) -> LoopState:
        options, recorder = self.options, self.recorder
        saves_only_best = self.policy.strategy == "best"
        plan = Plan(
            self.feed.seed,
            log_interval=options.log_interval if recorder.loggers else None,
            eval_steps="epoch",
            save_steps=None if saves_only_best else "epoch",
            save_epochs=self.policy.every or 1,
            save_best=saves_only_best,
            save_last=options.max_steps is not None and not saves_only_best,
            patience=options.patience,
            min_delta=options.min_delta,
        )
        recorder.loop = loop = Loop(
            self.engine,
            until_stopped(recorder.timed(self.feed.items(state)), recorder.stop_request),
            plan,
            state,
            evaluate=recorder.evaluate,
            save=self._save if self.checkpoints else None,
            listener=recorder,
            stop_requested=recorder.stop_request,
            health=self._health,
        )
        try:
            state = loop.run()
        except ValidationCutOff:  # A resume validates again.
            state = recorder.after_last_step
            if state.position.row:  # Or else the epoch had no batch.
                self._save(state)
            return state
        has_no_best = saves_only_best and state.best and state.best.value is None
        if self.checkpoints and has_no_best and recorder.rows and recorder.saved_epoch != self.feed.epoch:
            self._save(state)
        return state

    def _save(self, state: LoopState) -> None:
        """Save after an epoch, or within one, unless the run has died."""
        assert self.checkpoints and self._health
        learner, ledger = self.engine.learner, self.checkpoints.store
        learner.synchronize()
        self._health.check_before_replacing(are_weights_finite=learner.are_weights_finite())
        if self._health.cause_of_death:
            return
        position, row = self.feed.epochs.resumable_position(state.position), self.recorder.row
        is_interrupted = bool(position.row) and state.evaluated != state.step
        if position.row:
            losses, train = self.engine.epoch_losses(), self.feed.train
            in_epoch = {"tally": losses.state(), "random_now": global_rng.capture(train.data)}
            position = replace(position, state={**in_epoch, **position.state})
            if is_interrupted:
                loss = losses.loss(train.split.reduce)
                row = {"epoch": position.epoch, "improved": False, "monitor_value": None, "epoch_loss": loss}
        entry = self._ledger_entry(state, row, is_interrupted=is_interrupted)
        path = ledger.path_of(entry)
        check_replaceable(path)
        ledger.add(path, entry)

        stored, tensors = state_to_store(learner, self.options, self.feed.seed, ledger.entries)
        described = self._describe(state._replace(position=position), stored)
        self.checkpoints.save(path.resolve(), described, tensors, (WEIGHTS, BUFFERS, OPTIMIZER), replace=True)
        self._note_latest(path.resolve(), entry)
        self.recorder.saved_epoch = self.feed.epoch
        about = {key: row[key] for key in ("epoch", "monitor_value", "improved")}
        self.engine.fire("checkpoint", path=str(path), **about)

    def _ledger_entry(self, state: LoopState, row: dict[str, Any], *, is_interrupted: bool) -> Entry:
        assert state.best is not None
        entry = {"epoch": row["epoch"], "improved": row["improved"], "next_epoch": row["epoch"] + 1}
        entry |= {"monitor": nan_if_none(row["monitor_value"]), "monitor_name": self.monitor.name}
        might_replace_best = self.policy.strategy == "best" and not row["improved"]
        goes_aside = might_replace_best and (is_interrupted or state.best.value is not None)
        if is_interrupted or goes_aside:
            entry |= {"interrupted": True, "aside": goes_aside}
        return entry | {"epoch_loss": nan_if_none(row["epoch_loss"]), "step": state.step}

    def _describe(self, state: LoopState, stored: dict[str, Any]) -> RunState:
        log_identity = self.folder and self.folder.log_identity()
        stored = {"needs_metric": self.monitor.needs_function, "log": log_identity, **stored}
        record = TrainerRecord(name=FIT, prefers_best=self.policy.strategy == "best", state=stored)
        counters, backend = self.engine.read_counters(), self.engine.learner.backend
        data = DataPosition.at(state.position)
        environment = find_backend(backend).load().describe()
        return RunState.at(state, counters, data, backend=backend, environment=environment, trainer=record)

    def _report(self, state: LoopState) -> Report:
        assert state.best is not None
        options, source, recorder = self.options, self.source, self.recorder
        start, completed = self.feed.first_epoch, state.position.epoch
        has_reached_end = completed >= (ENDLESS if options.last_epoch is None else options.last_epoch)
        has_reached_end |= state.step >= (options.max_steps or ENDLESS)
        report = {
            "losses": recorder.losses,
            "losses_kept": options.keep_losses,
            "epochs": recorder.rows,
            "monitor_name": self.monitor.name,
            "best_metric": state.best.value,
            "stopped_early": not has_reached_end,
            "epochs_target": options.last_epoch,
            "epochs_ran": len(recorder.rows),
            "epochs_completed": completed,
            "start_epoch": start,
            "resume_from": source and str(source.path),
            "resumed_from_epoch": start - 1 if source else None,
            "artifact_policy": self.policy.to_dict(),
        }
        if options.max_steps:
            report["steps"] = state.step
        if skipped_steps := state.step - self.engine.learner.read_counters().updates:
            report["skipped_steps"] = skipped_steps
        return Report(json_safe(report))

"""One call of `fit`, as the loop's feed, engine, listener and saver."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.data.order import Position
from unified_trainer.dataflow import ambient
from unified_trainer.dataflow.loss import Call, is_scalar
from unified_trainer.dataflow.passes import Passes
from unified_trainer.dataflow.reduce import Tally, or_nan
from unified_trainer.dataflow.source import Source
from unified_trainer.dataflow.split import Split
from unified_trainer.dataflow.trees import describe
from unified_trainer.engine.protocol import Draw, Outcome, PassEnd, Step, Stepper, StepResult
from unified_trainer.errors import InputError, Interrupted, Origin
from unified_trainer.fit import saving
from unified_trainer.fit.bundle import json_safe
from unified_trainer.fit.hooks import Hooks
from unified_trainer.fit.learner import Learner, in_mode
from unified_trainer.fit.options import FitOptions
from unified_trainer.fit.policy import Policy
from unified_trainer.fit.shelf import Shelf
from unified_trainer.loop.evaluation import tally_of
from unified_trainer.loop.events import Listener
from unified_trainer.loop.loop import Loop, Saver
from unified_trainer.loop.plan import LoopState, Plan
from unified_trainer.loop.signals import StopRequest, stop_on_signals, until_cut_off
from unified_trainer.seeds import derive_seed

_UNREAD = 64
"""The latest steps, whose losses the host does not wait for."""


class _ValidationCutOff(Exception):
    """The signal that asks for a stop has killed the workers of the validation data."""


class FitRun(Stepper, Listener, Saver):
    def __init__(
        self, learner: Learner, hooks: Hooks, options: FitOptions, policy: Policy, metrics: Mapping[str, Any]
    ) -> None:
        self._learner, self._hooks, self._options, self._policy = learner, hooks, options, policy
        self._monitored = options.monitored(metrics)
        learner.check_monitor(options.monitor_mode)
        self.shelf = None if policy.path is None else Shelf(policy.path, options.monitor, options.epochs)
        if self.shelf:
            saving.check_storable(learner, options.metadata)
        self.losses: list[float] = []
        self.checkpoint: dict[str, Any] | None = None
        """The latest that was written or resumed, as a run bundle names it."""
        self._row: dict[str, Any] = {}
        self._rows: list[dict[str, Any]] = []
        self._unread: list[Outcome] = []

    def run(self, data: Any, splits: Mapping[str, Split], source: Checkpoint | None) -> dict[str, Any]:
        """Returns the report."""
        options, policy = self._options, self._policy
        state = self._start(data, splits, source)
        start, resumed = state.position.epoch, source and str(source.path)
        self._fire(
            "before_fit",
            epochs=options.epochs,
            start_epoch=start,
            resume_from=resumed,
            best_metric=state.best and state.best.value,
            dataset_size=self._passes.source.length,
            validation_size=self._validation and self._validation.length,
        )
        plan = Plan(
            self._seed,
            log_interval=None,
            eval_steps="epoch",
            save_steps=None if policy.strategy == "best" else "epoch",
            save_epochs=policy.every or 1,
            save_best=policy.strategy == "best",
            save_last=False,
            patience=options.patience,
            min_delta=options.min_delta,
        )
        state = self._run_loop(plan, state, source)
        completed = start + len(self._rows)
        report = {
            "losses": self.losses,
            "losses_kept": options.keep_losses,
            "epochs": self._rows,
            "monitor_name": options.monitor,
            "best_metric": state.best and state.best.value,
            "stopped_early": completed < options.epochs,
            "epochs_target": options.epochs,
            "epochs_ran": len(self._rows),
            "epochs_completed": completed,
            "start_epoch": start,
            "resume_from": resumed,
            "resumed_from_epoch": start - 1 if source else None,
            "artifact_policy": policy.described(),
        }
        return json_safe(report)

    def _run_loop(self, plan: Plan, state: LoopState, source: Checkpoint | None) -> LoopState:
        """Train. If there is a place to save, a signal saves after the step and raises `Interrupted`."""
        self._latest = state
        with (
            stop_on_signals() if self.shelf else nullcontext(StopRequest()) as self._request,
            in_mode(self._learner.model, training=True),
        ):
            feed = until_cut_off(self._feed(state.position, source), self._request)
            loop = Loop(
                self,
                feed,
                plan,
                state,
                evaluate=self._end_epoch,
                saver=self if self.shelf else None,
                listener=self,
                stop_requested=self._request,
            )
            try:
                state = loop.run()
            except _ValidationCutOff:  # A resume validates again.
                state = self._latest
                if state.position.row:  # Or else the epoch had no batch.
                    self.save(state)
        if self._request.signal_number is not None:
            raise Interrupted(self._request.signal_number, state.step)
        return state

    def _start(self, data: Any, splits: Mapping[str, Split], source: Checkpoint | None) -> LoopState:
        options, learner = self._options, self._learner
        state = LoopState(position=Position(), best=options.no_best_yet())
        first = source.manifest.data.position.epoch if source else 0
        if self.shelf:
            self.shelf.check_first(first)
        seed = saving.seed_of(source) if source else options.seed
        if options.seed not in (None, seed):
            raise InputError(f"`seed` is {options.seed}, but the checkpoint's is {seed}. Leave it out.")
        self._seed = learner.draw_seed() if seed is None else int(seed)

        def opened(data: Any, kind: str, name: str) -> Source:
            opened = Source(data, splits[kind], name, seed=self._seed, strict=options.strict_data_reuse)
            opened.refuse_reuse(
                options.epochs - first, " With `strict_data_reuse=False`, it goes on where it stopped."
            )
            return opened

        self._passes = Passes(opened(data, "train", "data"), learner.convert)
        held_out = options.validation_data
        self._validation = None if held_out is None else opened(held_out, "validation", "validation_data")
        if source:
            state, line = saving.resume(learner, source, options.no_best_yet())
            ambient.restore(state.position.state["random"], data)
            self._remember(source.path, line[-1])
            if self.shelf:
                self.shelf.line = line
        return state

    def _feed(self, position: Position, source: Checkpoint | None) -> Iterator[Draw | PassEnd]:
        for epoch in range(position.epoch, self._options.epochs):
            self._epoch, self._tally, self._saved = epoch, Tally(), False
            self._learner.seed(derive_seed(self._seed, "epoch", epoch))
            self._fire("before_epoch", epoch=epoch)
            if source and position.row:
                yield from self._rest_of_epoch(position, source)
                position = Position()
                continue
            # The generators have been restored and seeded already, and a hook may have drawn from them.
            saved = {
                key: value for key, value in (position.state or {}).items() if key in ("taken", "iterator")
            }
            yield from self._passes.one(Position(epoch, 0, saved or None))
            position = replace(position, state=None)

    def _rest_of_epoch(self, position: Position, source: Checkpoint) -> Iterator[Draw | PassEnd]:
        """Go on in the epoch that a signal has interrupted."""
        if "before_epoch" in self._hooks:  # The checkpoint holds its changes to the weights and the rate.
            saving.resume(self._learner, source, self._options.no_best_yet())
        state = dict(position.state)
        self._tally.load_state(state.pop("tally"))
        yield from self._passes.one(replace(position, state=state))

    def stepped(self, state: LoopState, step: Step, result: StepResult) -> None:
        self._latest = state

    def step(self, step: Step) -> StepResult:
        learner, hooks, call = self._learner, self._hooks, step.draw.micro_batches[0]
        learner.seed(step.dropout_seeds[0])
        if hooks:
            outcome, norm = self._step_with_hooks(step, call)
        else:
            outcome, norm = learner.step(call)
        self._unread.append(outcome)
        if len(self._unread) >= 2 * _UNREAD:
            self._read(_UNREAD)
        return StepResult(outcome.mean, norm)

    def _step_with_hooks(self, step: Step, call: Call) -> tuple[Outcome, Any]:
        learner, hooks = self._learner, self._hooks
        about = {"epoch": self._epoch, "step": step.number, "args": call.args, "kwargs": call.kwargs}
        self._fire("before_step", **about)
        if "after_backward" in hooks or "after_step" in hooks:
            outcome, gradients = learner.gradients(call)
            gradients = self._fire("after_backward", **about, loss=outcome.mean, grads=gradients)["grads"]
            norm = learner.update(outcome, gradients)
            clipped = {} if norm is None else {"grad_norm": norm}
            self._fire("after_step", **about, loss=outcome.mean, grads=gradients, **clipped)
        else:
            outcome, norm = learner.step(call)
        self._fire_batch("after_batch", step.draw.origin, outcome)
        return outcome, norm

    def _read(self, count: int | None = None) -> None:
        for outcome in self._unread[:count]:
            self._tally.add(outcome)
        del self._unread[:count]

    def _end_epoch(self, state: LoopState) -> dict[str, float]:
        assert state.best is not None
        self._read()
        learner, train, (held_out, val_loss) = self._learner, self._tally, self._validate()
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
        value = self._monitored(
            self._row | metrics | losses | {"model": learner.model, "optimizer": learner.optimizer}
        )
        if value is not None and not is_scalar(value):
            raise InputError(
                f"`metric` must return a number, but in epoch {self._epoch} it gave {describe(value)}."
            )
        value = None if value is None else float(value)
        self._row |= {"monitor_value": value} | {name: values for name, values in metrics.items() if values}
        learner.end_epoch(or_nan(value))
        return {state.best.metric: or_nan(value)}

    def _validate(self) -> tuple[Tally, float | None]:
        learner, source, epoch = self._learner, self._validation, self._epoch
        if source is None:
            return Tally(), None

        def evaluate(call: Call, origin: Origin) -> Outcome:
            outcome = learner.evaluate(call)
            self._fire_batch("after_validation_batch", origin, outcome)
            return outcome

        self._fire("before_validation", epoch=epoch, monitor_name=self._options.monitor)
        with ambient.undisturbed(), in_mode(learner.model, training=False):
            learner.seed(derive_seed(self._seed, "validation", epoch))
            batches = self._unless_cut_off(source.open(epoch).batches)
            tally = tally_of(batches, source.split, evaluate, learner.convert)
        loss = tally.loss(source.split.reduce)
        self._fire("after_validation", epoch=epoch, val_loss=loss, validation_batches=len(tally.losses))
        return tally, loss

    def _unless_cut_off(self, batches: Iterator[tuple[Any, Origin]]) -> Iterator[tuple[Any, Origin]]:
        try:
            yield from batches
        except Exception as error:
            if self._request():
                raise _ValidationCutOff from error
            raise

    def evaluated(self, state: LoopState, metrics: Mapping[str, float]) -> None:
        assert state.best is not None
        self._row |= {"improved": state.best.improved, "stale_epochs": state.best.stale}

    def save(self, state: LoopState) -> None:
        assert self.shelf is not None and state.best is not None
        options, position, row = self._options, self._passes.pinned(state.position), self._row
        if position.row:  # A signal has come within the epoch.
            self._read()
            row = {"epoch": position.epoch, "improved": False, "monitor_value": None}
            row["epoch_loss"] = self._tally.loss(self._passes.source.split.reduce)
            now = {"tally": self._tally.state(), "random_now": ambient.capture(self._passes.source.data)}
            position = replace(position, state={**now, **position.state})
        values = {key: row[key] for key in ("epoch", "improved")} | {"next_epoch": row["epoch"] + 1}
        values |= {"monitor": or_nan(row["monitor_value"]), "monitor_name": options.monitor}
        spares_the_best = self._policy.strategy == "best" and not row["improved"]
        if position.row or spares_the_best:
            values |= {"interrupted": True, "aside": spares_the_best}
        path, line = self.shelf.place(values | {"epoch_loss": or_nan(row["epoch_loss"])})
        saving.save(
            self._learner, path, state._replace(position=position), self._seed, line, options.metadata
        )
        self.shelf.line, self._saved = line, True
        self.shelf.prune(state.best, self._policy.keep_last_n)
        self._remember(path, line[-1])
        self._fire(
            "checkpoint", path=str(path), **{key: row[key] for key in ("epoch", "monitor_value", "improved")}
        )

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
        self._fire(
            "after_epoch",
            **self._row,
            best_metric=state.best and state.best.value,
            checkpoint_saved=self._saved,
        )

    def _fire(self, event: str, **context: Any) -> dict[str, Any]:
        context["model"] = self._learner.model
        self._hooks.fire(event, context)
        return context

    def _fire_batch(self, event: str, origin: Origin | None, outcome: Outcome) -> None:
        if origin and event in self._hooks:
            metrics = {name: float(value) for name, value in outcome.metrics.items()}
            where = {"epoch": origin.epoch, "batch_index": origin.batch_index}
            self._fire(event, **where, loss=outcome.mean, loss_value=float(outcome.mean), metrics=metrics)

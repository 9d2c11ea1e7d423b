"""Says what a checkpoint of `fit` holds, after an epoch or on a signal."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from unified_trainer.checkpoint.ledger import FIT, Entry
from unified_trainer.checkpoint.manifest import DataPosition, RunState, TrainerRecord
from unified_trainer.checkpoint.values import encode
from unified_trainer.dataflow import global_rng
from unified_trainer.dataflow.reduce import nan_if_none
from unified_trainer.engine.protocol import BUFFERS, OPTIMIZER, WEIGHTS
from unified_trainer.fit.call import FitCall
from unified_trainer.fit.epochs import FitRecorder
from unified_trainer.fit.feed import FitFeed
from unified_trainer.fit.learner import Learner
from unified_trainer.fit.locations import FitCheckpoints, check_replaceable
from unified_trainer.fit.resuming import KEPT_OPTIONS
from unified_trainer.loop.health import Health
from unified_trainer.loop.plan import LoopState
from unified_trainer.plugins.backends import find_backend


def check_storable(learner: Learner, metadata: Any) -> None:
    """Refuse what no checkpoint can hold before the first step, so that no epoch is lost to it."""
    encode(metadata, "metadata")
    learner.tensor_state()
    encode(learner.extra_state(), "model", lambda name, tensor: None)
    encode(learner.optimizer_state(), OPTIMIZER, lambda name, tensor: None)


class FitSaver:
    """Gives the manager the path, the tensors and the state of each save."""

    def __init__(
        self, checkpoints: FitCheckpoints, call: FitCall, feed: FitFeed, recorder: FitRecorder, health: Health
    ) -> None:
        self._checkpoints, self._call = checkpoints, call
        self._feed, self._recorder, self._health = feed, recorder, health
        self.latest: tuple[Path, Entry] | None = None

    def save(self, state: LoopState) -> None:
        learner, ledger = self._call.learner, self._checkpoints.store
        learner.synchronize()
        self._health.check_before_replacing(are_weights_finite=learner.are_weights_finite())
        if self._health.cause_of_death:
            return
        position, row = self._feed.epochs.resumable_position(state.position), self._recorder.row
        is_interrupted = bool(position.row) and state.evaluated != state.step
        if position.row:
            losses, train = self._call.engine.epoch_losses(), self._feed.train
            in_epoch = {"tally": losses.state(), "random_now": global_rng.capture(train.data)}
            position = replace(position, state={**in_epoch, **position.state})
            if is_interrupted:
                loss = losses.loss(train.split.reduce)
                row = {"epoch": position.epoch, "improved": False, "monitor_value": None, "epoch_loss": loss}
        entry = self._entry(state, row, is_interrupted=is_interrupted)
        path = ledger.path_of(entry)
        check_replaceable(path)
        ledger.add(path, entry)

        tensors: dict[str, Any] = {}
        described = self._describe(state._replace(position=position), tensors)
        groups, all_tensors = (WEIGHTS, BUFFERS, OPTIMIZER), learner.tensor_state(**{OPTIMIZER: tensors})
        self._checkpoints.save(path.resolve(), described, all_tensors, groups, replace=True)
        self.latest, self._recorder.saved_epoch = (path.resolve(), entry), self._feed.epoch
        about = {key: row[key] for key in ("epoch", "monitor_value", "improved")}
        self._call.engine.fire("checkpoint", path=str(path), **about)

    def _entry(self, state: LoopState, row: dict[str, Any], *, is_interrupted: bool) -> Entry:
        assert state.best is not None
        entry = {"epoch": row["epoch"], "improved": row["improved"], "next_epoch": row["epoch"] + 1}
        entry |= {"monitor": nan_if_none(row["monitor_value"]), "monitor_name": self._call.monitor.name}
        might_replace_best = self._call.policy.strategy == "best" and not row["improved"]
        goes_aside = might_replace_best and (is_interrupted or state.best.value is not None)
        if is_interrupted or goes_aside:
            entry |= {"interrupted": True, "aside": goes_aside}
        return entry | {"epoch_loss": nan_if_none(row["epoch_loss"]), "step": state.step}

    def _describe(self, state: LoopState, tensors: dict[str, Any]) -> RunState:
        """Return the run's plain state. The tensors of the optimizer and the extra state go to `tensors`."""
        call, learner = self._call, self._call.learner
        plain = {"seed": self._feed.seed, "metadata": call.options.metadata}
        plain |= {name: getattr(call.options, name) for name in KEPT_OPTIONS}
        stored = {
            "needs_metric": call.monitor.needs_function,
            "log": call.folder and call.folder.log_identity(),
            **encode(plain | {"line": self._checkpoints.store.entries, "kind": learner.optimizer_kind()}, ""),
            "optimizer": encode(learner.optimizer_state(), "", tensors.__setitem__),
            "extra": encode(learner.extra_state(), "model", tensors.__setitem__),
        }
        record = TrainerRecord(name=FIT, prefers_best=call.policy.strategy == "best", state=stored)
        counters, data, backend = learner.read_counters(), DataPosition.at(state.position), learner.backend
        environment = find_backend(backend).load().describe()
        return RunState.at(state, counters, data, backend=backend, environment=environment, trainer=record)

"""Saves and resumes the JAX `Trainer`, with all of its processes at the same step."""

import functools
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.manager import CheckpointManager
from unified_trainer.checkpoint.manifest import MANIFEST, DataPosition, RunState, TrainerRecord
from unified_trainer.checkpoint.retention import Retention
from unified_trainer.checkpoint.values import decode, encode
from unified_trainer.checkpoint.writer import WriteOptions
from unified_trainer.config.schema import Storage
from unified_trainer.dataflow.source import EpochFeed
from unified_trainer.engine.protocol import BUFFERS, EMA, OPTIMIZER, WEIGHTS
from unified_trainer.fit.locations import TrainerFolder
from unified_trainer.loop.best import Best
from unified_trainer.loop.plan import LoopState
from unified_trainer.model_io.restore import restore
from unified_trainer.schema.types import as_user_path
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.signals import StopRequest
from unified_trainer_jax.backend import describe
from unified_trainer_jax.distributed import gather_values
from unified_trainer_jax.trainer.config import TrainingConfig
from unified_trainer_jax.trainer.history import HistoryRecorder, LogState

NAME = "unified_trainer_jax.Trainer"


def find(source: Any, folder: TrainerFolder | None) -> Checkpoint:
    """Return the checkpoint that `resume_from_checkpoint` names. A run's folder stands for its newest."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"`resume_from_checkpoint` is {source!r}. Give the path of a checkpoint, or 'latest'."
        )
    if source != "latest":
        folder = TrainerFolder(as_user_path(Path(source)))
        if (folder.path / MANIFEST).exists():
            return Checkpoint(folder.path)
    if folder is None:
        raise InputError(
            "`resume_from_checkpoint` is 'latest', but `output_dir` is None. Name the run's folder."
        )
    found = CheckpointManager(folder).resume()
    if found is None:
        raise FileNotFoundError(f"`resume_from_checkpoint`: there is no checkpoint in {folder.path}.")
    return found


def resume(checkpoint: Checkpoint, recorder: HistoryRecorder, wanted: Best) -> None:
    """Load the engine's tensors and counters, and the recorder's state. Nothing changes unless all fit."""
    config, engine = recorder.config, recorder.engine
    stored, manifest, path = checkpoint.trainer_state(NAME), checkpoint.manifest, checkpoint.path
    if not stored["has_optimizer_state"]:
        raise FileNotFoundError(
            f"{path} has no optimizer state, because `save_optimizer_state` was off. Take only its weights, "
            "with `load_into`."
        )
    for name, now in _fixed_settings(config).items():
        if stored[name] != now:
            raise InputError(
                f"{path} was saved with `{name}` {stored[name]}, but it is {now} now. Set it back."
            )
    best = manifest.loop.best or wanted
    if best.metric == wanted.metric and config.greater_is_better is None:
        wanted = replace(wanted, greater_is_better=best.greater_is_better)
    if not best.measures_like(wanted):
        if best.value is not None:
            raise InputError(
                f"{path} has a best model by `{best.metric}`, but `metric_for_best_model` or "
                "`greater_is_better` has changed. Set it back."
            )
        best = wanted

    checkpoint.verify()
    restore(engine, checkpoint, [OPTIMIZER, *ema_groups(config)], dtypes=True)
    is_dynamic = config.loss_scale == "dynamic" and stored["dynamic_loss_scale"]
    current = engine.read_counters()._replace(streak=manifest.loop.loss_scale_streak)
    engine.write_counters(manifest.counters(current, keeps_loss_scale=is_dynamic))
    data = manifest.data
    if stored["positions"]:
        data = DataPosition.model_validate(stored["positions"][jax.process_index()])
    recorder.state = LoopState(manifest.step, data.position, best, stored["evaluated"])
    recorder.logs = LogState(**decode(stored["progress"]))


def ema_groups(config: TrainingConfig) -> list[str]:
    return [EMA] if config.ema_decay else []


def _fixed_settings(config: TrainingConfig) -> dict[str, int]:
    accumulation = int(config.gradient_accumulation_steps)
    return {"gradient_accumulation_steps": accumulation, "process_count": jax.process_count()}


@dataclass
class TrainerSaver:
    """Gives the manager the tensors and the state of each save, on every process."""

    folder: TrainerFolder
    recorder: HistoryRecorder
    epochs: EpochFeed
    storage: Storage

    def __post_init__(self) -> None:
        config = self.recorder.config
        self._is_main = jax.process_index() == 0
        self.checkpoints = CheckpointManager(
            self.folder,
            Retention(config.save_total_limit),
            WriteOptions(self.storage, background=config.save_async, is_main=self._is_main),
            awaits_confirmation=True,
            on_save=lambda path: self.recorder.notify("on_save", checkpoint_path=str(path)),
            barrier=_barrier,
        )
        self.has_saved = False
        self._last_step = self.recorder.state.step
        self._saved_steps = {step for step in self.folder.saved_steps() if step <= self._last_step}
        _barrier()
        if self._is_main:
            self.folder.supersede_after(self._last_step)

    def save(self, state: LoopState) -> None:
        self.checkpoints.wait()
        path = self.folder.checkpoint_path(state.step)
        has_stepped, self._last_step = state.step != self._last_step, state.step
        if state.step in self._saved_steps:
            self.checkpoints.amend(path, self._describe(state))
            return
        if not (has_stepped or (state.best and state.best.step == state.step)):
            return
        if self._is_main and os.path.lexists(self.folder.free_path(state.step)):
            raise FileExistsError(f"{path} is there already, and no run wrote it. Move it away.")
        self._saved_steps.add(state.step)
        self.has_saved = True
        groups = [WEIGHTS, BUFFERS, *ema_groups(self.recorder.config)]
        if self.recorder.config.save_optimizer_state:
            groups.append(OPTIMIZER)
        self.checkpoints.save(path, self._describe(state), self.recorder.engine, groups)

    def _describe(self, state: LoopState) -> RunState:
        config, counters = self.recorder.config, self.recorder.engine.read_counters()
        data = DataPosition.at(self.epochs.resumable_position(state.position))
        stored = {
            **_fixed_settings(config),
            "has_optimizer_state": config.save_optimizer_state,
            "dynamic_loss_scale": config.loss_scale == "dynamic",
            "evaluated": state.evaluated,
            "progress": encode(vars(self.recorder.logs_to_store()), "the log"),
            "positions": gather_values(data.model_dump(mode="json")) if jax.process_count() > 1 else None,
        }
        record = TrainerRecord(name=NAME, prefers_best=config.load_best_model_at_end, state=stored)
        return RunState.at(state, counters, data, backend="jax", environment=describe(), trainer=record)


class SharedStop:
    """Makes all processes stop at the same step, whichever of them got the signal.

    They vote after each step, and read the result a step later, so that no device waits. `local` is this
    process's request, and `request` is set on all of them at once.
    """

    def __init__(self, local: StopRequest, mesh: Mesh | None) -> None:
        assert mesh is not None
        flat = Mesh(mesh.devices.reshape(-1), ("devices",))
        self.request, self._local = StopRequest(), local
        self._sharding = NamedSharding(flat, PartitionSpec("devices"))
        self._highest = jax.jit(jnp.max, out_shardings=NamedSharding(flat, PartitionSpec()))
        self._ballot = functools.cache(self._make_ballot)
        self._vote: jax.Array | None = None

    def agree(self, is_done: bool) -> bool:
        """Return whether the loop stops. `is_done` is the same on all processes."""
        earlier, self._vote = self._vote, self._highest(self._ballot(self._local.signal_number or 0))
        result = self._vote if is_done else earlier
        if result is not None and int(result):
            self.request.signal_number = int(result)
        return is_done or self.request()

    def _make_ballot(self, number: int) -> jax.Array:
        shape = (self._sharding.num_devices,)
        return jax.make_array_from_callback(shape, self._sharding, lambda _: np.array([number], np.int32))


def _barrier() -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(NAME)

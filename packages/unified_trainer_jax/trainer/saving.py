"""The checkpoints of a `Trainer`: Orbax's or safetensors, in a run folder, under the core's manifest."""

import json
import os
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.manifest import MANIFEST, DataPosition, LoopRecord, RunState, TrainerRecord
from unified_trainer.checkpoint.pruner import Pruner
from unified_trainer.checkpoint.run_folder import supersede
from unified_trainer.checkpoint.values import decode, encode
from unified_trainer.checkpoint.writer import CheckpointWriter
from unified_trainer.config.schema import Storage
from unified_trainer.data.order import Position
from unified_trainer.engine.protocol import BUFFERS, EMA, OPTIMIZER, WEIGHTS
from unified_trainer.engine.update_rule import Counters
from unified_trainer.fit.folder import TrainerFolder
from unified_trainer.loop.best import Best
from unified_trainer.loop.plan import LoopState
from unified_trainer.model_io.restore import restore
from unified_trainer.schema.types import as_user_path
from unified_trainer.utils.errors import InputError
from unified_trainer_jax.backend import describe
from unified_trainer_jax.engine import JaxEngine
from unified_trainer_jax.trainer.config import TrainingConfig
from unified_trainer_jax.trainer.history import History, Progress

NAME = "unified_trainer_jax.Trainer"


def find(source: Any, folder: TrainerFolder | None) -> Checkpoint:
    """What `resume_from_checkpoint` means. A run's folder stands for its newest checkpoint."""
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
    if (found := folder.newest_whole()) is None:
        raise FileNotFoundError(f"`resume_from_checkpoint`: there is no checkpoint in {folder.path}.")
    return found


def resume(
    checkpoint: Checkpoint, engine: JaxEngine, config: TrainingConfig, like: Best
) -> tuple[LoopState, Progress]:
    """Nothing changes unless all of it fits."""
    own, manifest, path = checkpoint.trainer_state(NAME), checkpoint.manifest, checkpoint.path
    if not own["has_optimizer_state"]:
        raise FileNotFoundError(
            f"{path} has no optimizer state, because `save_optimizer_state` was off. Take only its weights, "
            "with `load_into`."
        )
    for name, now in _fixed(config).items():
        if own[name] != now:
            raise InputError(f"{path} was saved with `{name}` {own[name]}, but it is {now} now. Set it back.")
    if config.greater_is_better is None and manifest.loop.best and manifest.loop.best.metric == like.metric:
        like = replace(like, greater_is_better=manifest.loop.best.greater_is_better)
    best = manifest.loop.best if manifest.loop.best and manifest.loop.best.measures_like(like) else like
    if best is like and manifest.loop.best and manifest.loop.best.value is not None:
        raise InputError(
            f"{path} has a best model by `{manifest.loop.best.metric}`, but `metric_for_best_model` or "
            "`greater_is_better` has changed. Set it back."
        )
    checkpoint.verify()
    restore(engine, checkpoint, [OPTIMIZER, *[EMA] * bool(config.ema_decay)], dtypes=True)
    loop, scale = manifest.loop, engine.read_counters().loss_scale
    dynamic = config.loss_scale == "dynamic" and own["dynamic_loss_scale"]
    engine.write_counters(
        Counters(manifest.updates, loop.loss_scale if dynamic else scale, loop.loss_scale_streak)
    )
    position = (
        DataPosition.model_validate(own["positions"][jax.process_index()])
        if own["positions"]
        else manifest.data
    )
    return LoopState(manifest.step, position.position, best, own["evaluated"]), Progress(
        **decode(own["progress"])
    )


def _fixed(config: TrainingConfig) -> dict[str, int]:
    return {
        "gradient_accumulation_steps": int(config.gradient_accumulation_steps),
        "process_count": jax.process_count(),
    }


class Saver:
    """The loop's `Saver`, on every process. `on_save` is called on the loop's thread."""

    def __init__(
        self,
        folder: TrainerFolder,
        history: History,
        config: TrainingConfig,
        storage: Storage,
        pinned: Callable[[Position], Position],
        on_save: Callable[[Path], None],
    ) -> None:
        self._folder, self._history, self._config = folder, history, config
        self._pinned, self._on_save, self._leads = pinned, on_save, jax.process_index() == 0
        self._writer = CheckpointWriter(storage, background=config.save_async, is_main=self._leads)
        self._pruner = Pruner(
            folder,
            lambda state: folder.prune(state.best, config.save_total_limit, up_to=state.step),
            background=config.save_async,
        )
        self.has_saved = False
        self._whole: deque[Path] = deque()
        self._start = history.state.step
        steps = folder.saved_steps()
        self._steps = {step for step in steps if step <= self._start}
        wait_for_all()
        for step in set(steps) - self._steps if self._leads else ():
            supersede(folder.checkpoint_path(step))

    def save(self, state: LoopState) -> None:
        self.wait()
        config, path = self._config, self._folder.checkpoint_path(state.step)
        is_old, self._start = state.step == self._start, state.step
        if state.step in self._steps:
            self._writer.amend(path, self._describe(state))
            return
        if is_old and not (state.best and state.best.step == state.step):
            return
        if self._leads and os.path.lexists(self._folder.free_path(state.step)):
            raise FileExistsError(f"{path} is there already, and no run wrote it. Move it away.")
        self._steps.add(state.step)
        self.has_saved = True
        groups = [
            WEIGHTS,
            BUFFERS,
            *[EMA] * bool(config.ema_decay),
            *[OPTIMIZER] * config.save_optimizer_state,
        ]

        def committed() -> None:
            self._pruner.written(state)
            self._whole.append(path)

        self._writer.save(path, self._describe(state), self._history.engine, groups, then=committed)

    def confirm(self, step: int) -> None:
        self._pruner.sound_step = step

    def discard_unconfirmed(self) -> None:
        self.wait()
        self._pruner.discard_unconfirmed()

    def check(self) -> None:
        self._writer.check()
        self._pruner.check()
        while self._whole:
            self._on_save(self._whole.popleft())

    def wait(self) -> None:
        self._writer.wait()
        self._pruner.wait()
        wait_for_all()
        self.check()

    def close(self) -> None:
        self._writer.close()
        self._pruner.close()

    def _describe(self, state: LoopState) -> RunState:
        config, counters = self._config, self._history.engine.read_counters()
        data = DataPosition.at(self._pinned(state.position))
        own = {
            **_fixed(config),
            "has_optimizer_state": config.save_optimizer_state,
            "dynamic_loss_scale": config.loss_scale == "dynamic",
            "evaluated": state.evaluated,
            "progress": encode(vars(self._history.to_store()), "the log"),
            "positions": _of_all_processes(data.model_dump(mode="json")) if jax.process_count() > 1 else None,
        }
        return RunState(
            step=state.step,
            updates=counters.updates,
            backend="jax",
            environment=describe(),
            loop=LoopRecord(
                loss_scale=counters.loss_scale, loss_scale_streak=counters.streak, best=state.best
            ),
            data=data,
            trainer=TrainerRecord(name=NAME, prefers_best=config.load_best_model_at_end, state=own),
        )


def wait_for_all() -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(NAME)


def _of_all_processes(value: Any) -> list[Any]:
    text = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    rows = multihost_utils.process_allgather(np.frombuffer(text.ljust(longest), np.uint8))
    return [json.loads(row.tobytes()) for row in rows]

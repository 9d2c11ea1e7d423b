"""Stores Lightning's training state in the core's checkpoints."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.manager import CheckpointManager
from unified_trainer.checkpoint.manifest import DataPosition, RunState, TrainerRecord
from unified_trainer.checkpoint.retention import Retention
from unified_trainer.checkpoint.run_folder import RunFolder
from unified_trainer.checkpoint.values import decode, encode
from unified_trainer.checkpoint.writer import WriteOptions
from unified_trainer.engine.protocol import OPTIMIZER, WEIGHTS
from unified_trainer.engine.update_rule import Counters
from unified_trainer.loop.plan import LoopState
from unified_trainer_torch import backend
from unified_trainer_torch.tensors import ModuleState, from_numpy

NAME = "unified_trainer_lightning.experiment"
OURS = "unified_trainer"
"""The driver's key in Lightning's state."""

_WEIGHTS_PREFIX = "state_dict."
_SECONDS_BETWEEN_WRITES = 5.0
"""A small table's epoch takes less time than a write. A kill then costs this much work at most."""


class BufferedCheckpointIO(TorchCheckpointIO):
    """Keeps a copy of what Lightning saves, and gives the manager the best and the newest on request.

    Lightning's launcher also passes weights between its processes through this, and those go their usual way.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = RunFolder(folder)
        self.state = LoopState()
        self._copies: dict[int, tuple[LoopState, Any, dict[str, dict[str, torch.Tensor]]]] = {}
        self._written_at = time.monotonic()

    def manager(self) -> CheckpointManager[RunFolder]:
        """Return a new manager. None is kept, because Lightning pickles this plugin."""
        return CheckpointManager(self.folder, Retention(limit=1), WriteOptions(quiet=True))

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        state = self.state
        if Path(path) != self.folder.checkpoint_path(state.step):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        groups: dict[str, dict[str, torch.Tensor]] = {WEIGHTS: {}, OPTIMIZER: {}}

        def keep(name: str, tensor: torch.Tensor) -> None:
            group = WEIGHTS if name.startswith(_WEIGHTS_PREFIX) else OPTIMIZER
            groups[group][name.removeprefix(_WEIGHTS_PREFIX)] = tensor.detach().to("cpu", copy=True)

        # A module is built from its config, so its hyperparameters are not needed.
        needed = {key: item for key, item in checkpoint.items() if not re.search("hyper_param|hparams", key)}
        best_step = state.best.step if state.best else None
        self._copies = {step: copy for step, copy in self._copies.items() if step == best_step}
        self._copies[state.step] = state, encode(needed, "", keep), groups

    def load_checkpoint(
        self, path: Any, map_location: Callable[..., Any] | None = None, weights_only: Any = None
    ) -> dict[str, Any]:
        if Path(path).is_dir():
            return read_state(Checkpoint(Path(path)))
        return super().load_checkpoint(path, weights_only=True)

    def is_due(self) -> bool:
        return time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES

    def write(self) -> None:
        for step, (state, stored, groups) in sorted(self._copies.items()):
            described = RunState.at(
                state,
                Counters(updates=step, loss_scale=1.0, streak=0),
                DataPosition.at(state.position),
                backend="lightning",
                environment=backend.describe(),
                trainer=TrainerRecord(name=NAME, prefers_best=True, state=stored),
            )
            tensors = ModuleState(torch.nn.Module(), None, **groups)
            path = self.folder.checkpoint_path(step)
            self.manager().save(path, described, tensors, list(groups), replace=True)
        self._copies, self._written_at = {}, time.monotonic()


def read_state(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the state as Lightning saved it."""
    tensors = {_WEIGHTS_PREFIX + name: tensor for name, tensor in checkpoint.tensors(WEIGHTS)}
    tensors.update(checkpoint.tensors(OPTIMIZER))
    return decode(checkpoint.trainer_state(NAME), lambda name: from_numpy(tensors[name]))

"""Lightning's training state, in the core's checkpoints."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.manifest import DataPosition, LoopRecord, RunState, TrainerRecord
from unified_trainer.checkpoint.run_folder import RunFolder
from unified_trainer.checkpoint.values import decode, encode
from unified_trainer.checkpoint.writer import CheckpointWriter
from unified_trainer.engine.protocol import OPTIMIZER, WEIGHTS
from unified_trainer.loop.plan import LoopState
from unified_trainer_torch import backend
from unified_trainer_torch.tensors import ModuleState, from_numpy

NAME = "unified_trainer_lightning.experiment"
OURS = "unified_trainer"
"""The driver's key in Lightning's state."""

_SECONDS_BETWEEN_WRITES = 5.0
"""A small table's epoch takes less time than a write. A kill then costs this much work at most."""


class Store(TorchCheckpointIO):
    """Takes a copy of what Lightning saves, and writes the best and the newest when it is asked to.

    Lightning's launcher also passes weights between its processes through this, and those go their usual way.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = RunFolder(folder)
        self.state = LoopState()
        self._copies: dict[int, tuple[LoopState, Any, dict[str, torch.Tensor]]] = {}
        self._written = time.monotonic()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if Path(path) != self.folder.checkpoint_path(self.state.step):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        tensors: dict[str, torch.Tensor] = {}

        def keep(name: str, tensor: torch.Tensor) -> None:
            tensors[name] = tensor.detach().to("cpu", copy=True)

        # A module is built from its config, so its hyperparameters are not needed.
        needed = {key: one for key, one in checkpoint.items() if not re.search("hyper_param|hparams", key)}
        own = encode(needed, "", keep)
        best = self.state.best.step if self.state.best else None
        self._copies = {step: one for step, one in self._copies.items() if step == best}
        self._copies[self.state.step] = self.state, own, tensors

    def load_checkpoint(
        self, path: Any, map_location: Callable[..., Any] | None = None, weights_only: Any = None
    ) -> dict[str, Any]:
        return (
            read_state(Checkpoint(Path(path)))
            if Path(path).is_dir()
            else super().load_checkpoint(path, weights_only=True)
        )

    def is_due(self) -> bool:
        return time.monotonic() - self._written > _SECONDS_BETWEEN_WRITES

    def write(self) -> None:
        for step, (state, own, tensors) in sorted(self._copies.items()):
            weights = {
                name.removeprefix("state_dict."): tensors.pop(name)
                for name in list(tensors)
                if name.startswith("state_dict.")
            }
            described = RunState(
                step=step,
                updates=step,
                backend="lightning",
                environment=backend.describe(),
                loop=LoopRecord(best=state.best),
                data=DataPosition.at(state.position),
                trainer=TrainerRecord(name=NAME, prefers_best=True, state=own),
            )
            holder = ModuleState(torch.nn.Module(), None, **{WEIGHTS: weights, OPTIMIZER: tensors})
            CheckpointWriter(quiet=True).save(
                self.folder.checkpoint_path(step), described, holder, (WEIGHTS, OPTIMIZER), replace=True
            )
        if self._copies:
            self.folder.prune(self.state.best, 1)
        self._copies, self._written = {}, time.monotonic()


def read_state(checkpoint: Checkpoint) -> dict[str, Any]:
    """As Lightning saved it."""
    tensors = {f"state_dict.{name}": one for name, one in checkpoint.tensors(WEIGHTS)} | dict(
        checkpoint.tensors(OPTIMIZER)
    )
    return decode(checkpoint.trainer_state(NAME), lambda name: from_numpy(tensors[name]))

"""Finds the checkpoint that a user means by a run or a checkpoint. Nothing here writes."""

import os
from pathlib import Path

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.manifest import MANIFEST
from unified_trainer.checkpoint.mirror import Mirror
from unified_trainer.checkpoint.run_folder import RunFolder
from unified_trainer.config.schema import RunConfig
from unified_trainer.config.stored import CONFIG
from unified_trainer.utils.errors import InputError, quoted


def open_checkpoint(model: str | os.PathLike[str]) -> Checkpoint:
    """Open a checkpoint, or a run's newest one, or its best one if it set `load_best_model_at_end`."""
    path = Path(model)
    if not path.is_dir():
        problem = "is not a folder" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}. Name a run folder, or one of its checkpoint-<step> folders.")
    run = RunFolder(path)
    steps = run.saved_steps()
    if (path / MANIFEST).exists() or (path.name.startswith("checkpoint-") and not steps):
        return Checkpoint(path)
    if not steps:
        fix = "Train it to its first save." if (path / CONFIG).exists() else "Name the `output_dir` of a run."
        if any(path.glob("checkpoint-*.diverged*")):
            raise InputError(f"{path} died before it had a sound checkpoint. Train it anew, in a new folder.")
        if inside := sorted(file.parent for file in path.glob(f"[!.]*/{MANIFEST}")):
            raise InputError(f"{path} is no run folder. Name one of the checkpoints in it: {quoted(inside)}.")
        raise InputError(f"{path} holds no checkpoint. {fix}")
    newest = Checkpoint(run.checkpoint_path(steps[-1]))
    return (run.best() or newest) if newest.manifest.prefers_best else newest


def config_to_continue(config: RunConfig) -> RunConfig | None:
    """Return the stored config of the checkpoint that `train` would continue, or None for a new run.

    That is the newest readable one in `output_dir`, or else in the mirror. Raises `InputError` if the mirror
    is needed and cannot be read. Whether the run may continue it is checked later.
    """
    manifest = RunFolder(config.output_dir).newest_manifest()
    if manifest is None and config.checkpoint.mirror:
        manifest = Mirror(config).newest_manifest()
    return manifest.config if manifest else None

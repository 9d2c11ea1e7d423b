"""Gives each run an identity, and tells whether two checkpoints are from one run."""

import uuid
from pathlib import Path

from unified_trainer.checkpoint.manifest import Manifest, RunIdentity, Stage
from unified_trainer.config.schema import RunConfig


def next_identity(config: RunConfig, resumed: Manifest | None, first_step: int) -> RunIdentity:
    """Return the identity of a run that starts with a resolved config, going on from `resumed` if given."""
    stage, new_id = _stage(config, first_step), uuid.uuid4().hex
    if resumed is None:
        return RunIdentity(id=new_id, stages=(stage,))
    identity = resumed.identity or RunIdentity(id=new_id, began_in_format_1=True, stages=stages_of(resumed))
    if identity.stages[-1].settings == stage.settings:
        return identity
    return identity.model_copy(update={"stages": (*identity.stages, stage)})


def is_proven_same_run(first: Manifest, second: Manifest) -> bool:
    return bool(first.identity and second.identity and first.identity.id == second.identity.id)


def may_be_same_run(first: Manifest, second: Manifest) -> bool:
    """Return whether the ids agree, or say nothing because both runs began in format 1."""
    began_in_format_1 = (run.identity is None or run.identity.began_in_format_1 for run in (first, second))
    return is_proven_same_run(first, second) or all(began_in_format_1)


def is_finished_elsewhere(manifest: Manifest, folder: Path) -> bool:
    """Return whether a checkpoint is the finished model of a run in another folder, as a copy's original."""
    if (config := manifest.config) is None or config.output_dir == folder:
        return False
    if config.training.max_steps:
        return manifest.step >= config.training.max_steps
    return manifest.data.position.epoch >= (config.training.epochs or 1)


def stages_of(manifest: Manifest) -> tuple[Stage, ...]:
    """Return the stages. A checkpoint in format 1 knows only the settings of its own step."""
    assert manifest.config is not None
    return manifest.identity.stages if manifest.identity else (_stage(manifest.config, manifest.step),)


def _stage(config: RunConfig, first_step: int) -> Stage:
    """Return a stage with the fields that a continued run may change, and that change its numbers."""
    settings = {
        "backend": config.backend,
        "training.precision": config.training.precision,
        "training.loss_scale": config.training.loss_scale,
        "optimizer.schedule_steps": config.optimizer.schedule_steps,
    }
    return Stage(first_step=first_step, settings=settings)

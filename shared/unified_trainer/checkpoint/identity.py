"""Gives each run an identity, and tells whether two checkpoints are from one run."""

import uuid
from collections.abc import Iterable
from pathlib import Path

from unified_trainer.checkpoint.manifest import Manifest, RunIdentity, Stage
from unified_trainer.config.schema import RunConfig
from unified_trainer.loggers.files import parse_row


def next_identity(config: RunConfig, own: Manifest | None, first_step: int) -> RunIdentity:
    """Return the identity of a run that starts now with a resolved config, going on from `own` if given."""
    stage = _stage(config, first_step)
    if own is None:
        return RunIdentity(id=uuid.uuid4().hex, stages=(stage,))
    identity = own.identity or RunIdentity(id=uuid.uuid4().hex, began_in_format_1=True, stages=_stages(own))
    if identity.stages[-1].settings == stage.settings:
        return identity
    return identity.model_copy(update={"stages": (*identity.stages, stage)})


def is_proven_same_run(one: Manifest, other: Manifest) -> bool:
    return one.identity is not None and other.identity is not None and one.identity.id == other.identity.id


def may_be_same_run(one: Manifest, other: Manifest) -> bool:
    """Return whether the ids agree, or say nothing because both runs began in format 1."""
    began_in_format_1 = (each.identity is None or each.identity.began_in_format_1 for each in (one, other))
    return is_proven_same_run(one, other) or all(began_in_format_1)


def is_finished_elsewhere(manifest: Manifest, folder: Path) -> bool:
    """Return whether a checkpoint is the finished model of a run in another folder, as a copy's original."""
    if (config := manifest.config) is None or config.output_dir == folder:
        return False
    if config.training.max_steps:
        return manifest.step >= config.training.max_steps
    return manifest.data.position.epoch >= (config.training.epochs or 1)


def history_agrees(one: Manifest, other: Manifest, rows: Iterable[bytes], others: Iterable[bytes]) -> bool:
    """Return whether two runs that began in format 1 are one, given the lines of their `metrics.jsonl`.

    A training row holds a timing, which no two runs share. Without a common row, the settings have to do.
    """
    last = min(one.step, other.step)
    first, second = (
        {row["step"]: row for row in map(parse_row, lines) if row and row["step"] <= last and "loss" in row}
        for lines in (rows, others)
    )
    if common := first.keys() & second.keys():
        return first[min(common)] == second[min(common)]
    return _stages(one)[0].settings | {"backend": None} == _stages(other)[0].settings | {"backend": None}


def divergence(one: Manifest, other: Manifest) -> str | None:
    """Say at which step two copies of a run first computed with different settings, or return None."""
    both = _stages(one), _stages(other)
    known = range(max(stages[0].first_step for stages in both), min(one.step, other.step) + 1)
    for step in sorted(stage.first_step for stages in both for stage in stages if stage.first_step in known):
        first, second = ([each for each in stages if each.first_step <= step][-1].settings for stages in both)
        for name, value in first.items():
            if second.get(name, value) != value:
                return f"at step {step}, `{name}` was {value} in one and {second[name]} in the other"
    return None


def _stages(manifest: Manifest) -> tuple[Stage, ...]:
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

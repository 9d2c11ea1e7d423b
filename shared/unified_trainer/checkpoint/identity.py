"""Gives each run an identity, and tells whether two checkpoints are from one run."""

import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path

from unified_trainer.checkpoint.manifest import Manifest, RunIdentity, Stage
from unified_trainer.config.schema import RunConfig
from unified_trainer.loggers.files import parse_row


def next_identity(config: RunConfig, resumed: Manifest | None, first_step: int) -> RunIdentity:
    """Return the identity of a run that starts with a resolved config, going on from `resumed` if given."""
    stage, new_id = _stage(config, first_step), uuid.uuid4().hex
    if resumed is None:
        return RunIdentity(id=new_id, stages=(stage,))
    identity = resumed.identity or RunIdentity(id=new_id, began_in_format_1=True, stages=_stages(resumed))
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


def history_agrees(
    first: Manifest, second: Manifest, first_lines: Iterable[bytes], second_lines: Iterable[bytes]
) -> bool:
    """Return whether two runs that began in format 1 are one, given the lines of their `metrics.jsonl`.

    A training row holds a timing, which differs between runs. Without a common row, the settings have to do.
    """
    last = min(first.step, second.step)
    ours, theirs = (
        {row["step"]: row for row in map(parse_row, lines) if row and row["step"] <= last and "loss" in row}
        for lines in (first_lines, second_lines)
    )
    if common := ours.keys() & theirs.keys():
        return ours[min(common)] == theirs[min(common)]
    any_backend = {"backend": None}
    return _stages(first)[0].settings | any_backend == _stages(second)[0].settings | any_backend


def divergence(first: Manifest, second: Manifest) -> str | None:
    """Say at which step two copies of a run first computed with different settings, or return None."""
    both = _stages(first), _stages(second)
    known = range(max(stages[0].first_step for stages in both), min(first.step, second.step) + 1)
    for step in sorted(stage.first_step for stages in both for stage in stages if stage.first_step in known):
        ours, theirs = (_settings_at(stages, step) for stages in both)
        for name, value in ours.items():
            if theirs.get(name, value) != value:
                return f"at step {step}, `{name}` was {value} in one and {theirs[name]} in the other"
    return None


def _settings_at(stages: Iterable[Stage], step: int) -> Mapping[str, object]:
    return [stage for stage in stages if stage.first_step <= step][-1].settings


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

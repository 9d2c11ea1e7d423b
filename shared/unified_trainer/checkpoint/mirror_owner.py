"""Tells which run a mirror belongs to, and refuses another run's. Nothing here writes."""

from collections.abc import Collection, Mapping
from typing import Literal

from pydantic import BaseModel, ValidationError

from unified_trainer.checkpoint.manifest import MANIFEST, Manifest
from unified_trainer.checkpoint.remote import RemoteFolder
from unified_trainer.checkpoint.run_folder import LOCK, step_of
from unified_trainer.config.changes import check_resume
from unified_trainer.config.schema import RunConfig
from unified_trainer.config.stored import CONFIG, is_stored_config
from unified_trainer.loggers.files import METRICS, parse_row
from unified_trainer.utils.errors import InputError

MARKER = "mirror.json"


class Marker(BaseModel):
    """The file `mirror.json`, which a process writes before each upload, so that other writers notice."""

    format_version: Literal[1] = 1
    run_id: str | None
    """The run's id, which it lacks while its newest checkpoint is in format 1."""
    writer_id: str
    step: int

    @classmethod
    def parse(cls, content: bytes) -> "Marker | None":
        try:
            return cls.model_validate_json(content)
        except ValidationError:
            return None

    @classmethod
    def may_belong_to(cls, content: bytes, local: Manifest) -> bool:
        """Return whether a marker with this content, or the lack of one, may belong to the run of `local`."""
        if local.identity is None or local.began_in_format_1:
            return True
        return (marker := cls.parse(content)) is not None and marker.run_id == local.identity.id


def check_is_a_mirror(remote: RemoteFolder, names: Collection[str], newest: Manifest | None) -> None:
    """Refuse a remote folder with these names if it is a run's folder, or has another program's files."""
    if LOCK in names or (newest and newest.identity and MARKER not in names):
        raise InputError(
            f"`checkpoint.mirror`: {remote.url} is a run's own folder or a copy of one, whose checkpoints "
            "would be pruned. Name an empty place. To continue that run, name its folder: `train FOLDER`."
        )
    if MANIFEST in names:
        raise InputError(f"`checkpoint.mirror`: {remote.url} is a checkpoint. Name an empty place.")
    if newest:
        return
    if MARKER in names:
        is_ours = Marker.parse(remote.read(MARKER)) is not None
    else:
        is_ours = CONFIG in names and is_stored_config(remote.read(CONFIG))
    taken = sorted(name for name in names if name in (CONFIG, METRICS, MARKER) or step_of(name) is not None)
    if taken and not is_ours:
        raise InputError(
            f"`checkpoint.mirror`: {remote.url} holds {taken[0]}, which no run of unified-trainer wrote, "
            "and a run would replace it. Name another place."
        )


def check_is_a_copy(remote: RemoteFolder, newest: Manifest, local: Manifest, config: RunConfig) -> None:
    """Refuse a mirror whose newest checkpoint does not fit `local`, the newest in the run's folder."""
    folder = config.output_dir
    fix = "Choose a new `checkpoint.mirror`, or a new `output_dir` to go on from the mirror."
    if local.config:
        check_resume(local.config, config)
    if local.data.sources["train"].identity != newest.data.sources["train"].identity:
        raise InputError(f"The mirror {remote.url} holds a run on other data than {folder}. {fix}")
    is_same = local.is_proven_same_run(newest)
    if not is_same and local.config and local.may_be_same_run(newest):
        rows = (folder / METRICS).read_bytes() if (folder / METRICS).exists() else b""
        is_same = _history_agrees(local, newest, rows, remote.read(METRICS))
    if not is_same:
        raise InputError(f"The mirror {remote.url} holds another run than {folder}. {fix}")
    if difference := _divergence(local, newest):
        raise InputError(
            f"{folder} and the mirror {remote.url} hold copies of one run that have gone different ways: "
            f"{difference}. {fix}"
        )
    assert newest.config is not None
    theirs = newest.config.optimizer.schedule_steps
    ours = local.config.optimizer.schedule_steps if local.config else None
    if local.step < newest.step and theirs not in (ours, config.optimizer.schedule_steps):
        raise InputError(
            f"The mirror {remote.url} holds a copy of {folder} that went on with `optimizer.schedule_steps` "
            f"{theirs}, not {ours}. Give that value to follow it. {fix}"
        )


def _history_agrees(first: Manifest, second: Manifest, first_log: bytes, second_log: bytes) -> bool:
    """Return whether two runs that began in format 1 are one, given the content of their `metrics.jsonl`.

    A training row holds a timing, which differs between runs. Without a common row, the settings have to do.
    """
    last = min(first.step, second.step)
    ours, theirs = (
        {row["step"]: row for row in map(parse_row, lines) if row and row["step"] <= last and "loss" in row}
        for lines in (first_log.splitlines(), second_log.splitlines())
    )
    if common := ours.keys() & theirs.keys():
        return ours[min(common)] == theirs[min(common)]
    any_backend = {"backend": None}
    return first.stages[0].settings | any_backend == second.stages[0].settings | any_backend


def _divergence(first: Manifest, second: Manifest) -> str | None:
    """Say at which step two copies of a run first computed with different settings, or return None."""
    both = first.stages, second.stages
    known = range(max(stages[0].first_step for stages in both), min(first.step, second.step) + 1)
    for step in sorted(stage.first_step for stages in both for stage in stages if stage.first_step in known):
        ours, theirs = _settings_at(first, step), _settings_at(second, step)
        for name, value in ours.items():
            if theirs.get(name, value) != value:
                return f"at step {step}, `{name}` was {value} in one and {theirs[name]} in the other"
    return None


def _settings_at(manifest: Manifest, step: int) -> Mapping[str, object]:
    return [stage for stage in manifest.stages if stage.first_step <= step][-1].settings

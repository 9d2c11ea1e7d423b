"""Tells whose a mirror is, and refuses one that is not the run's own. Nothing here writes."""

from collections.abc import Collection
from typing import Literal

from pydantic import BaseModel, ValidationError

from unified_trainer.checkpoint.identity import (
    divergence,
    history_agrees,
    is_proven_same_run,
    may_be_same_run,
)
from unified_trainer.checkpoint.manifest import MANIFEST, Manifest
from unified_trainer.checkpoint.remote import RemoteFolder
from unified_trainer.checkpoint.run_folder import LOCK, step_of
from unified_trainer.config.changes import check_resume
from unified_trainer.config.schema import RunConfig
from unified_trainer.config.stored import CONFIG, is_stored_config
from unified_trainer.loggers.files import METRICS
from unified_trainer.utils.errors import InputError

MARKER = "mirror.json"


class Marker(BaseModel):
    """`mirror.json`, which a process writes before each upload, so that any other writer notices."""

    format_version: Literal[1] = 1
    run_id: str | None
    """None while the run's newest checkpoint is in format 1."""
    writer_id: str
    step: int

    @classmethod
    def of(cls, newest: Manifest, writer_id: str) -> "Marker":
        return cls(
            run_id=newest.identity.id if newest.identity else None, writer_id=writer_id, step=newest.step
        )

    @classmethod
    def parse(cls, content: bytes) -> "Marker | None":
        try:
            return cls.model_validate_json(content)
        except ValidationError:
            return None

    @classmethod
    def writer_of(cls, content: bytes) -> str | None:
        return marker.writer_id if (marker := cls.parse(content)) else None

    @classmethod
    def may_name(cls, content: bytes, own: Manifest) -> bool:
        """Return whether a marker with this content, or the lack of one, may belong to the run of `own`."""
        if own.identity is None or own.identity.began_in_format_1:
            return True
        return (marker := cls.parse(content)) is not None and marker.run_id == own.identity.id


def check_is_a_mirror(remote: RemoteFolder, names: Collection[str], newest: Manifest | None) -> None:
    """Refuse a place that holds `names` if it is a run's folder, or has another program's files."""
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


def check_same_run(remote: RemoteFolder, newest: Manifest, own: Manifest | None, config: RunConfig) -> None:
    """Refuse a mirror whose newest checkpoint does not fit the config, or `own`, the folder's newest."""
    assert newest.config is not None
    if own:
        _check_is_a_copy(remote, newest, own, config)
    check_resume(newest.config, config, where=f"The mirror {remote.url}")


def _check_is_a_copy(remote: RemoteFolder, newest: Manifest, own: Manifest, config: RunConfig) -> None:
    folder = config.output_dir
    fix = "Choose a new `checkpoint.mirror`, or a new `output_dir` to go on from the mirror."
    if own.config:
        check_resume(own.config, config)
    if own.data.sources["train"].identity != newest.data.sources["train"].identity:
        raise InputError(f"The mirror {remote.url} holds a run on other data than {folder}. {fix}")
    is_same = is_proven_same_run(own, newest)
    if not is_same and own.config and may_be_same_run(own, newest):
        rows = (folder / METRICS).read_bytes() if (folder / METRICS).exists() else b""
        is_same = history_agrees(own, newest, rows.splitlines(), remote.read(METRICS).splitlines())
    if not is_same:
        raise InputError(f"The mirror {remote.url} holds another run than {folder}. {fix}")
    if difference := divergence(own, newest):
        raise InputError(
            f"{folder} and the mirror {remote.url} hold copies of one run that have gone different ways: "
            f"{difference}. {fix}"
        )
    assert newest.config is not None
    theirs, ours = newest.config.optimizer.schedule_steps, own.config and own.config.optimizer.schedule_steps
    if own.step < newest.step and theirs not in (ours, config.optimizer.schedule_steps):
        raise InputError(
            f"The mirror {remote.url} holds a copy of {folder} that went on with `optimizer.schedule_steps` "
            f"{theirs}, not {ours}. Give that value to follow it. {fix}"
        )

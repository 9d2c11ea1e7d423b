"""Saves a `fit` after an epoch or on a signal, and goes on from such a save."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.manifest import MANIFEST, DataPosition, LoopRecord, RunState, TrainerRecord
from unified_trainer.checkpoint.values import decode, encode
from unified_trainer.checkpoint.writer import CheckpointWriter
from unified_trainer.engine.protocol import BUFFERS, OPTIMIZER, WEIGHTS
from unified_trainer.engine.update_rule import Counters
from unified_trainer.fit.bundle import checkpoint_of
from unified_trainer.fit.folder import NAME, FitFolder
from unified_trainer.fit.learner import Learner
from unified_trainer.fit.monitor import Monitor
from unified_trainer.fit.options import FitOptions
from unified_trainer.fit.shelf import Entry, FolderShelf, Shelf, entries_of
from unified_trainer.loop.best import Best
from unified_trainer.loop.plan import LoopState
from unified_trainer.model_io.restore import restore
from unified_trainer.plugins.backends import find_backend
from unified_trainer.schema.types import as_user_path
from unified_trainer.utils.callables import with_dict
from unified_trainer.utils.errors import InputError, listed
from unified_trainer.utils.files import undo_half_replacement

log = logging.getLogger(__name__)

_KEPT = ("gradient_accumulation_steps", "precision")


def check_storable(learner: Learner, metadata: Any) -> None:
    """Before the first step, so that no epoch is lost to it."""
    encode(metadata, "metadata")
    learner.holder()
    encode(learner.extra_state(), "model", lambda name, tensor: None)
    encode(learner.optimizer_state(), OPTIMIZER, lambda name, tensor: None)


def save(
    learner: Learner,
    path: Path,
    state: LoopState,
    options: FitOptions,
    line: list[Entry],
    for_a_resume: Mapping[str, Any],
    *,
    prefers_best: bool,
) -> None:
    """Write a checkpoint. `for_a_resume` has further plain values for its trainer's state."""
    tensors: dict[str, Any] = {}
    plain = {name: getattr(options, name) for name in ("seed", "metadata", *_KEPT)}
    own = {
        **for_a_resume,
        **encode(plain | {"line": line, "kind": learner.optimizer_kind()}, ""),
        "optimizer": encode(learner.optimizer_state(), "", tensors.__setitem__),
        "extra": encode(learner.extra_state(), "model", tensors.__setitem__),
    }
    counters = learner.read_counters()
    described = RunState(
        step=state.step,
        updates=counters.updates,
        backend=learner.backend,
        environment=find_backend(learner.backend).load().describe(),
        loop=LoopRecord(loss_scale=counters.loss_scale, loss_scale_streak=counters.streak, best=state.best),
        data=DataPosition.at(state.position),
        trainer=TrainerRecord(name=NAME, prefers_best=prefers_best, state=own),
    )
    holder = learner.holder(**{OPTIMIZER: tensors})
    CheckpointWriter().save(path.resolve(), described, holder, (WEIGHTS, BUFFERS, OPTIMIZER), replace=True)


def find(source: Any, shelf: Shelf | None, trainer: Any, *, required: bool) -> Checkpoint | None:
    """What `resume_from` means. Unless it is `required`, there may be no latest or best one yet."""
    if callable(source):
        source = with_dict(source, ("trainer", "model"), "`resume_from`")(
            {"trainer": trainer, "model": trainer.model}
        )
    if source is None:
        return None
    if isinstance(source, str) and source in ("latest", "best"):
        if shelf is None:
            raise InputError(
                f"`resume_from` is {source!r}, but where? Give `checkpoint_path` or `output_dir`."
            )
        found = shelf.find(source)
        if found is None and required:
            raise FileNotFoundError(
                f"`resume_from` is {source!r}, but there is no such checkpoint where this call saves. To "
                f"start afresh in that case, use `artifact_policy(resume={source!r})`."
            )
        return found
    if not isinstance(source, str | os.PathLike | Mapping):
        raise InputError(
            f"`resume_from` is {source!r}. Give a checkpoint, a run bundle, 'latest', 'best' or a function."
        )
    place = source if isinstance(source, Mapping) else as_user_path(Path(source))
    path, epoch = (place, None) if isinstance(place, Path) and not place.is_file() else checkpoint_of(place)
    undo_half_replacement(path)
    if not (path / MANIFEST).exists() and (latest := FolderShelf(FitFolder(path)).find("latest")):
        return latest
    if not (path / MANIFEST).exists():
        inside = sorted(file.parent for file in path.glob(f"[!.]*/{MANIFEST}"))
        hint = f" It holds {listed(inside)}." if inside else ""
        raise FileNotFoundError(f"`resume_from`: there is no checkpoint at {path}.{hint}")
    found = Checkpoint(path)
    if epoch not in (None, now := entries_of(found)[-1]["epoch"]):
        log.warning("The run bundle ends with epoch %s, but %s now holds epoch %d.", epoch, path, now)
    return found


def continued(options: FitOptions, checkpoint: Checkpoint) -> FitOptions:
    """Return the options of a resumed run, which keeps its stored values for those that are not given."""
    stored = checkpoint.trainer_state(NAME)
    if options.seed not in (None, stored["seed"]):
        raise InputError(f"`seed` is {options.seed}, but the checkpoint's is {stored['seed']}. Leave it out.")
    kept = {name: getattr(options, name) or stored.get(name) for name in _KEPT}
    return replace(options, seed=stored["seed"], **kept)


def best_of(checkpoint: Checkpoint) -> Best | None:
    """Return the best of a checkpoint's run, or None if no epoch of it has ended."""
    best = checkpoint.manifest.loop.best
    return best if best and (best.value is not None or best.stale) else None


def lacks_its_metric(checkpoint: Checkpoint, monitor: Monitor) -> bool:
    """Return whether a function gave the checkpoint's best under a loss's name, and is now left out."""
    if (best := best_of(checkpoint)) is None or monitor.is_computed:
        return False
    is_rising_loss = best.greater_is_better and not (monitor.metric_of_the_loss or monitor.has_mode)
    return checkpoint.trainer_state(NAME).get("needs_metric", is_rising_loss)  # Format 1 does not say.


def resume(learner: Learner, checkpoint: Checkpoint, like: Best) -> tuple[LoopState, list[Entry]]:
    """Load a checkpoint, and return where its run stood. Nothing changes unless all of it fits."""
    own, manifest, path = checkpoint.trainer_state(NAME), checkpoint.manifest, checkpoint.path
    best = best_of(checkpoint) or like
    if not best.measures_like(like):
        saved, now = (
            f"`{each.metric}` ({'max' if each.greater_is_better else 'min'})" for each in (best, like)
        )
        raise InputError(f"{path} monitored {saved}, but `monitor` is {now}. Give the same one, or none.")
    if manifest.backend != learner.backend or decode(own["kind"]) != learner.optimizer_kind():
        raise InputError(
            f"{path} holds the state of {manifest.backend}'s {decode(own['kind'])}, which does not fit "
            f"{learner.backend}'s {learner.optimizer_kind()}. Build the optimizer as it was, or take only "
            "the weights, with `load_into`."
        )
    checkpoint.verify()
    restore(learner.holder(), checkpoint, (), dtypes=True)
    tensors = dict(checkpoint.tensors(OPTIMIZER))
    optimizer, extra = decode(
        [own["optimizer"], own.get("extra", {})], lambda name: learner.from_host(tensors[name])
    )
    learner.load_optimizer_state(optimizer)
    learner.load_extra_state(extra)
    counters = learner.rule.initial_counters()._replace(updates=manifest.updates)
    if learner.rule.growth_interval and own.get("precision") == "fp16":
        counters = Counters(manifest.updates, manifest.loop.loss_scale, manifest.loop.loss_scale_streak)
    learner.write_counters(counters)
    position = manifest.data.position
    state = LoopState(manifest.step, position, best, evaluated=None if position.row else manifest.step)
    return state, entries_of(checkpoint)

"""Finds the checkpoint that `resume_from` names, checks that `fit` may go on from it, and loads it."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.ledger import FIT, entries_of
from unified_trainer.checkpoint.manager import CheckpointManager
from unified_trainer.checkpoint.manifest import MANIFEST
from unified_trainer.checkpoint.values import decode
from unified_trainer.engine.protocol import OPTIMIZER
from unified_trainer.fit.bundle import checkpoint_of
from unified_trainer.fit.call import FitCall
from unified_trainer.fit.folder import FitFolder
from unified_trainer.fit.learner import Learner
from unified_trainer.fit.locations import FitCheckpoints, FolderLedger
from unified_trainer.fit.monitor import Monitor
from unified_trainer.fit.options import FitOptions
from unified_trainer.loop.best import Best
from unified_trainer.loop.plan import ENDLESS
from unified_trainer.model_io.restore import restore
from unified_trainer.schema.types import as_user_path
from unified_trainer.utils.callables import bind_dict
from unified_trainer.utils.errors import InputError, quoted
from unified_trainer.utils.files import restore_replaced_folder

log = logging.getLogger(__name__)

KEPT_OPTIONS = ("gradient_accumulation_steps", "precision")


def find(
    source: Any, checkpoints: FitCheckpoints | None, trainer: Any, *, required: bool
) -> Checkpoint | None:
    """Return the checkpoint that `resume_from` names. Unless `required`, there may be no latest or best."""
    if callable(source):
        context = {"trainer": trainer, "model": trainer.model}
        source = bind_dict(source, tuple(context), "`resume_from`")(context)
    if source is None:
        return None
    if not (isinstance(source, str) and source in ("latest", "best")):
        return _open_named(source)
    if checkpoints is None:
        raise InputError(f"`resume_from` is {source!r}, but where? Give `checkpoint_path` or `output_dir`.")
    found = checkpoints.best() if source == "best" else checkpoints.resume()
    if found is None and required:
        raise FileNotFoundError(
            f"`resume_from` is {source!r}, but there is no such checkpoint where this call saves. To start "
            f"afresh in that case, use `artifact_policy(resume={source!r})`."
        )
    return found


def _open_named(source: Any) -> Checkpoint:
    """Open a checkpoint, the latest one in a run's folder, or the one that a run bundle names."""
    if not isinstance(source, str | os.PathLike | Mapping):
        raise InputError(
            f"`resume_from` is {source!r}. Give a checkpoint, a run bundle, 'latest', 'best' or a function."
        )
    named = source if isinstance(source, Mapping) else as_user_path(Path(source))
    path, epoch = (named, None) if isinstance(named, Path) and not named.is_file() else checkpoint_of(named)
    restore_replaced_folder(path)
    if not (path / MANIFEST).exists():
        if latest := CheckpointManager(FolderLedger(FitFolder(path))).resume():
            return latest
        inside = sorted(file.parent for file in path.glob(f"[!.]*/{MANIFEST}"))
        hint = f" It holds {quoted(inside)}." if inside else ""
        raise FileNotFoundError(f"`resume_from`: there is no checkpoint at {path}.{hint}")
    found = Checkpoint(path)
    saved_epoch = entries_of(found)[-1]["epoch"]
    if epoch not in (None, saved_epoch):
        log.warning("The run bundle ends with epoch %s, but %s now holds epoch %d.", epoch, path, saved_epoch)
    return found


def options_to_continue(options: FitOptions, checkpoint: Checkpoint) -> FitOptions:
    """Return the options of a resumed run, which keeps its stored values for those that are not given."""
    stored = checkpoint.trainer_state(FIT)
    if options.seed not in (None, stored["seed"]):
        raise InputError(f"`seed` is {options.seed}, but the checkpoint's is {stored['seed']}. Leave it out.")
    kept = {name: getattr(options, name) or stored.get(name) for name in KEPT_OPTIONS}
    return replace(options, seed=stored["seed"], **kept)


def stored_best(checkpoint: Checkpoint) -> Best | None:
    """Return the best of a checkpoint's run, or None if no epoch of it has ended."""
    best = checkpoint.manifest.loop.best
    return best if best and (best.value is not None or best.stale) else None


def best_to_continue(call: FitCall, checkpoint: Checkpoint) -> Best:
    """Return the best with which the run goes on, or refuse a monitor that cannot continue the stored one."""
    options, policy, monitor = call.options, call.policy, call.monitor
    best, wanted = stored_best(checkpoint), monitor.no_best_yet()
    if best is None:
        return wanted
    has_epochs_left = call.first_epoch < (options.last_epoch or ENDLESS)
    starts_anew = has_epochs_left and _lacks_its_function(checkpoint, best, monitor)
    if starts_anew:
        problem = f"{checkpoint.path} monitored the value of a function"
        if options.patience is not None or policy.strategy == "best" or policy.keep_last_n is not None:
            raise InputError(f"{problem}. Give it as `metric` again.")
        log.warning("%s, but there is no `metric` now, so the best starts anew.", problem)
    if not best.measures_like(wanted):
        saved, now = (f"`{at.metric}` ({'max' if at.greater_is_better else 'min'})" for at in (best, wanted))
        raise InputError(
            f"{checkpoint.path} monitored {saved}, but `monitor` is {now}. Give the same one, or none."
        )
    if starts_anew:
        monitor.start_anew()
        return monitor.no_best_yet()
    return best


def _lacks_its_function(checkpoint: Checkpoint, best: Best, monitor: Monitor) -> bool:
    """Return whether a function gave the checkpoint's best under a loss's name, and is now left out."""
    is_rising_loss = best.greater_is_better and not (monitor.loss_metric or monitor.has_mode)
    needs_function = checkpoint.trainer_state(FIT).get("needs_metric", is_rising_loss)  # Not in format 1
    return needs_function and not monitor.is_computed


def load_state(learner: Learner, checkpoint: Checkpoint) -> None:
    """Load the weights, the optimizer's state and the counters. Nothing changes unless all of it fits."""
    stored, manifest = checkpoint.trainer_state(FIT), checkpoint.manifest
    if manifest.backend != learner.backend or decode(stored["kind"]) != learner.optimizer_kind():
        raise InputError(
            f"{checkpoint.path} holds the state of {manifest.backend}'s {decode(stored['kind'])}, which does "
            f"not fit {learner.backend}'s {learner.optimizer_kind()}. Build the optimizer as it was, or take "
            "only the weights, with `load_into`."
        )
    checkpoint.verify()
    restore(learner.tensor_state(), checkpoint, (), dtypes=True)
    tensors = dict(checkpoint.tensors(OPTIMIZER))
    encoded = [stored["optimizer"], stored.get("extra", {})]
    optimizer, extra = decode(encoded, lambda name: learner.from_host(tensors[name]))
    learner.load_optimizer_state(optimizer)
    learner.load_extra_state(extra)
    is_dynamic = bool(learner.rule.growth_interval) and stored.get("precision") == "fp16"
    learner.write_counters(manifest.counters(learner.rule.initial_counters(), keeps_loss_scale=is_dynamic))

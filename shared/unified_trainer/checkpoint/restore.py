"""Puts saved tensors into a model or an optimizer. All are checked before the first is changed."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.model import SavedModel
from unified_trainer.checkpoint.saved_model import CheckpointModel
from unified_trainer.engine.layout import Spec
from unified_trainer.engine.protocol import BUFFERS, EMA, WEIGHTS, Array, Holder
from unified_trainer.errors import InputError, listed

_TORCH_ONLY = "num_batches_tracked"
"""A batch norm's count, which the other frameworks do without."""


def check_fit(
    own: Mapping[str, Spec],
    saved: Mapping[str, Spec],
    source: Path | str,
    what: str,
    *,
    dtypes: bool = False,
    fix: str | None = None,
) -> None:
    problems = []
    for names, others, words in (
        (own, saved, "It lacks {}."),
        (saved, own, "It has {}, without a place here."),
    ):
        if alone := [name for name in names if name not in others and not name.endswith(_TORCH_ONLY)]:
            problems.append(words.format(listed(alone)))
    for name in own.keys() & saved.keys():
        if own[name].shape != saved[name].shape:
            problems.append(f"Its `{name}` has the shape {saved[name].shape}, not {own[name].shape}.")
        elif dtypes and own[name].dtype != saved[name].dtype:
            problems.append(f"Its `{name}` is {saved[name].dtype}, not {own[name].dtype}.")
    if problems:
        fix = (
            fix
            or f"Build it as it was saved{'' if dtypes else ', or map its names and layouts with `names`'}."
        )
        raise InputError(f"{source} does not fit {what}. {' '.join(problems[:6])} {fix}")


def model_specs(holder: Holder) -> dict[str, Spec]:
    return holder.layouts()[WEIGHTS].stored | holder.layouts()[BUFFERS].stored


def write_model(holder: Holder, tensors: Iterable[tuple[str, Array]]) -> None:
    """Whether a tensor trains here need not be as it was where it was saved."""
    groups = {name: group for group in (WEIGHTS, BUFFERS) for name in holder.layouts()[group].stored}
    for name, tensor in tensors:
        if name in groups:
            holder.write(groups[name], name, tensor)


def load_model(holder: Holder, saved: SavedModel, *, ema: bool = False) -> None:
    tensors = saved.weights(ema=ema)
    check_fit(model_specs(holder), saved.specs(), saved.path, "the model")
    write_model(holder, tensors)


def restore(holder: Holder, checkpoint: Checkpoint, groups: Iterable[str], *, dtypes: bool = False) -> None:
    """The model and these groups. An average that the checkpoint lacks starts from its weights."""
    saved = CheckpointModel(checkpoint)
    check_fit(model_specs(holder), saved.specs(), saved.path, "the model")
    weights, specs = holder.layouts()[WEIGHTS].stored, saved.specs()
    check_fit(weights, {name: specs[name] for name in weights}, saved.path, "the model", dtypes=dtypes)
    restore_state(holder, checkpoint, groups, lambda: load_model(holder, saved), dtypes=dtypes)


def restore_state(
    holder: Holder,
    checkpoint: Checkpoint,
    groups: Iterable[str],
    load: Callable[[], None],
    *,
    dtypes: bool = False,
) -> None:
    """`load` puts the model in place."""
    groups = [group for group in groups if group != EMA or EMA in checkpoint.manifest.tensors]
    for group in groups:
        own = holder.layouts()[group].stored
        check_fit(own, checkpoint.specs(group), checkpoint.path, f"the state `{group}`", dtypes=dtypes)
    load()
    for group in groups:
        load_group(holder, checkpoint, group)
    if EMA not in groups:
        restart_average(holder)


def load_group(holder: Holder, checkpoint: Checkpoint, group: str) -> None:
    """A sharded holder reads only the files that have its rows."""
    for name, tensor in checkpoint.tensors(group, lambda name: holder.rows(group, name)):
        holder.write(group, name, tensor)


def restart_average(holder: Holder) -> None:
    for name in holder.layouts()[EMA].own if EMA in holder.layouts() else ():
        holder.put(EMA, name, holder.get(WEIGHTS, name))

"""Puts saved tensors into a model or an optimizer. All are checked before the first is changed."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.engine.layout import StoredForm, TensorLayout, TensorSpec, folded
from unified_trainer.engine.protocol import BUFFERS, EMA, WEIGHTS, Array, TensorState
from unified_trainer.engine.recurrent import counterparts, why_unmatched
from unified_trainer.model_io.loading import CheckpointModel
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.utils.errors import InputError, listed

_TORCH_ONLY = "num_batches_tracked"
"""A batch norm's count, which the other frameworks do without."""


def check_fit(
    own: Mapping[str, TensorSpec],
    saved: Mapping[str, TensorSpec],
    source: Path | str,
    what: str,
    *,
    dtypes: bool = False,
    fix: str | None = None,
) -> None:
    problems = []
    unmatched = {
        name: spec.shape for name, spec in {**own, **saved}.items() if (name in own) != (name in saved)
    }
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
        reason = why_unmatched(unmatched)
        raise InputError(
            " ".join([f"{source} does not fit {what}.", *problems[:6], *filter(None, [reason]), fix])
        )


class _Respelled(TensorState):
    def __init__(self, holder: TensorState, forms: Mapping[str, StoredForm]) -> None:
        self._holder = holder
        self._layouts = {
            group: TensorLayout(layout.own, {**layout.forms, **forms}, of_gradients=layout.of_gradients)
            for group, layout in holder.layouts().items()
        }

    def layouts(self) -> Mapping[str, TensorLayout]:
        return self._layouts

    def get(self, group: str, own_name: str) -> Array:
        return self._holder.get(group, own_name)

    def put(self, group: str, own_name: str, value: Array) -> None:
        self._holder.put(group, own_name, value)


def spelled_as(holder: TensorState, saved: Collection[str], stale: Collection[str] = ()) -> TensorState:
    """Return the holder with the names that another model, or an earlier release, has for its tensors."""
    other_names, forms = counterparts(model_specs(holder), saved), {}
    for own_name, form in _forms(holder).items():
        if form.plain and form.plain.name in saved:
            forms[own_name] = form.plain
        elif form.copies and form.name in stale:
            forms[own_name] = replace(form, name=form.copies[-1])
        elif form.name in other_names:
            forms[own_name] = replace(form, name=other_names[form.name])
    return _Respelled(holder, forms) if forms else holder


def _forms(holder: TensorState) -> dict[str, StoredForm]:
    return holder.layouts()[WEIGHTS].forms | holder.layouts()[BUFFERS].forms


def _stale_copies(holder: TensorState, saved: SavedModel) -> set[str]:
    """Return the names under which MLX once stored a layer that is used twice, without training them."""
    if not (isinstance(saved, CheckpointModel) and saved.checkpoint.manifest.backend == "mlx"):
        return set()
    names = saved.specs()
    shared = (form for form in _forms(holder).values() if form.copies and form.copies[-1] in names)
    return {name for form in shared for name in (form.name, *form.copies[:-1])}


def _without(specs: Mapping[str, TensorSpec], names: Collection[str]) -> dict[str, TensorSpec]:
    return {name: spec for name, spec in specs.items() if name not in names}


def _fitted(holder: TensorState, saved: SavedModel) -> TensorState:
    """Return the holder with the saved model's names, or refuse a model that does not fit."""
    stale, specs = _stale_copies(holder, saved), saved.specs()
    holder = spelled_as(holder, specs, stale)
    check_fit(model_specs(holder), _without(specs, stale), saved.path, "the model")
    return holder


def missing_bias(second_bias: str, source: object) -> InputError:
    return InputError(
        f"{source} has a GRU with a bias inside its reset gate, the last third of `{second_bias}`, which "
        "`nnx.GRUCell` lacks. Port that layer with Linen's `GRUCell`, which has it, or use an LSTM."
    )


def model_specs(holder: TensorState) -> dict[str, TensorSpec]:
    return holder.layouts()[WEIGHTS].stored | holder.layouts()[BUFFERS].stored


def write_model(holder: TensorState, tensors: Iterable[tuple[str, Array]]) -> None:
    """Whether a tensor trains here need not be as it was where it was saved."""
    groups = {name: group for group in (WEIGHTS, BUFFERS) for name in holder.layouts()[group].stored}
    folds = holder.layouts()[WEIGHTS].folds | holder.layouts()[BUFFERS].folds
    for name, tensor in folded(folds.values(), tensors):
        if name in groups:
            holder.write(groups[name], name, tensor)


def load_model(holder: TensorState, saved: SavedModel, *, ema: bool = False) -> None:
    tensors, holder = saved.weights(ema=ema), _fitted(holder, saved)
    layouts = (holder.layouts()[group] for group in (WEIGHTS, BUFFERS))
    lacking = {fold.second: fold.rows for layout in layouts for fold in layout.lacking_rows()}
    for name, tensor in saved.weights(ema=ema) if lacking else ():
        if name in lacking and tensor[lacking[name] :].any():
            raise missing_bias(name, saved.path)
    write_model(holder, tensors)


def restore(
    holder: TensorState, checkpoint: Checkpoint, groups: Iterable[str], *, dtypes: bool = False
) -> None:
    """The model and these groups. An average that the checkpoint lacks starts from its weights."""
    saved = CheckpointModel(checkpoint)
    fitted, stale = _fitted(holder, saved), _stale_copies(holder, saved)
    weights, specs = fitted.layouts()[WEIGHTS].stored, saved.specs()
    check_fit(weights, {name: specs[name] for name in weights}, saved.path, "the model", dtypes=dtypes)
    restore_state(fitted, checkpoint, groups, lambda: load_model(holder, saved), dtypes=dtypes, stale=stale)


def restore_state(
    holder: TensorState,
    checkpoint: Checkpoint,
    groups: Iterable[str],
    load: Callable[[], None],
    *,
    dtypes: bool = False,
    stale: Collection[str] = (),
) -> None:
    """Restore these groups, but for their `stale` tensors. `load` puts the model in place."""
    groups = [group for group in groups if group != EMA or EMA in checkpoint.manifest.tensors]
    for group in groups:
        own, saved = holder.layouts()[group].stored, _without(checkpoint.specs(group), stale)
        check_fit(own, saved, checkpoint.path, f"the state `{group}`", dtypes=dtypes)
    load()
    for group in groups:
        load_group(holder, checkpoint, group)
    if EMA not in groups:
        restart_average(holder)


def load_group(holder: TensorState, checkpoint: Checkpoint, group: str) -> None:
    """A sharded holder reads only the files that have its rows."""
    layout, tensors = (
        holder.layouts()[group],
        checkpoint.tensors(group, lambda name: holder.rows(group, name)),
    )
    for name, tensor in tensors if layout.of_gradients else folded(layout.folds.values(), tensors):
        if name in layout.stored:
            holder.write(group, name, tensor)


def restart_average(holder: TensorState) -> None:
    for name in holder.layouts()[EMA].own if EMA in holder.layouts() else ():
        holder.put(EMA, name, holder.get(WEIGHTS, name))

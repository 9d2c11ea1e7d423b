"""Puts saved tensors into a model or an optimizer. All are checked before the first is changed."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.engine.layout import StoredForm, TensorLayout, TensorSpec, fold_biases
from unified_trainer.engine.protocol import BUFFERS, EMA, WEIGHTS, Array, TensorState
from unified_trainer.engine.recurrent import explain_unmatched, recurrent_renames
from unified_trainer.model_io.loading import CheckpointModel
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.utils.errors import InputError, quoted

_TORCH_ONLY = "num_batches_tracked"
"""A batch norm's count, which the other frameworks do without."""


def check_fit(
    expected: Mapping[str, TensorSpec],
    saved: Mapping[str, TensorSpec],
    source: Path | str,
    what: str,
    *,
    dtypes: bool = False,
    fix: str | None = None,
) -> None:
    """Refuse saved tensors whose names or shapes, or on request dtypes, are not the expected ones."""
    missing = {name: spec.shape for name, spec in expected.items() if name not in saved}
    unexpected = {name: spec.shape for name, spec in saved.items() if name not in expected}
    problems = []
    for shapes, words in ((missing, "It lacks {}."), (unexpected, "It has {}, without a place here.")):
        if names := [name for name in shapes if not name.endswith(_TORCH_ONLY)]:
            problems.append(words.format(quoted(names)))
    for name in expected.keys() & saved.keys():
        if expected[name].shape != saved[name].shape:
            problems.append(f"Its `{name}` has the shape {saved[name].shape}, not {expected[name].shape}.")
        elif dtypes and expected[name].dtype != saved[name].dtype:
            problems.append(f"Its `{name}` is {saved[name].dtype}, not {expected[name].dtype}.")
    if problems:
        or_map = "" if dtypes else ", or map its names and layouts with `names`"
        sentences = [f"{source} does not fit {what}.", *problems[:6], explain_unmatched(missing | unexpected)]
        raise InputError(" ".join([*filter(None, sentences), fix or f"Build it as it was saved{or_map}."]))


class _Renamed(TensorState):
    """A view of a state in which some tensors have other stored names."""

    def __init__(self, state: TensorState, forms: dict[str, StoredForm]) -> None:
        self._state = state
        self._layouts = {
            group: TensorLayout(layout.native, layout.forms | forms, holds_gradients=layout.holds_gradients)
            for group, layout in state.layouts().items()
        }

    def layouts(self) -> Mapping[str, TensorLayout]:
        return self._layouts

    def get(self, group: str, native_name: str) -> Array:
        return self._state.get(group, native_name)

    def put(self, group: str, native_name: str, value: Array) -> None:
        self._state.put(group, native_name, value)


def with_saved_names(state: TensorState, saved: Collection[str], stale: Collection[str] = ()) -> TensorState:
    """Return a view of the state under the names that another model, or an earlier release, stored."""
    other_names, forms = recurrent_renames(model_specs(state), saved), {}
    for native_name, form in _forms(state).items():
        if form.unconverted and form.unconverted.name in saved:
            forms[native_name] = form.unconverted
        elif form.copies and form.name in stale:
            forms[native_name] = replace(form, name=form.copies[-1])
        elif form.name in other_names:
            forms[native_name] = replace(form, name=other_names[form.name])
    return _Renamed(state, forms) if forms else state


def _forms(state: TensorState) -> dict[str, StoredForm]:
    return state.layouts()[WEIGHTS].forms | state.layouts()[BUFFERS].forms


def _stale_copies(state: TensorState, saved: SavedModel) -> set[str]:
    """Return the names under which MLX once stored a layer that is used twice, without training them."""
    if not (isinstance(saved, CheckpointModel) and saved.checkpoint.manifest.backend == "mlx"):
        return set()
    names = saved.specs()
    shared = (form for form in _forms(state).values() if form.copies and form.copies[-1] in names)
    return {name for form in shared for name in (form.name, *form.copies[:-1])}


def _without(specs: Mapping[str, TensorSpec], names: Collection[str]) -> dict[str, TensorSpec]:
    return {name: spec for name, spec in specs.items() if name not in names}


def _match_names(state: TensorState, saved: SavedModel) -> TensorState:
    """Return a view of the state under the saved model's names, or refuse a model that does not fit."""
    stale, specs = _stale_copies(state, saved), saved.specs()
    state = with_saved_names(state, specs, stale)
    check_fit(model_specs(state), _without(specs, stale), saved.path, "the model")
    return state


def missing_bias_error(second_bias: str, source: object) -> InputError:
    return InputError(
        f"{source} has a GRU with a bias inside its reset gate, the last third of `{second_bias}`, which "
        "`nnx.GRUCell` lacks. Port that layer with Linen's `GRUCell`, which has it, or use an LSTM."
    )


def model_specs(state: TensorState) -> dict[str, TensorSpec]:
    return state.layouts()[WEIGHTS].stored | state.layouts()[BUFFERS].stored


def write_model(state: TensorState, tensors: Iterable[tuple[str, Array]]) -> None:
    """Write tensors into the weights or the buffers, wherever this model has each of them."""
    groups = {name: group for group in (WEIGHTS, BUFFERS) for name in state.layouts()[group].stored}
    folds = state.layouts()[WEIGHTS].folds | state.layouts()[BUFFERS].folds
    for name, tensor in fold_biases(folds.values(), tensors):
        if name in groups:
            state.write(groups[name], name, tensor)


def load_model(state: TensorState, saved: SavedModel, *, ema: bool = False) -> None:
    tensors = saved.weights(ema=ema)
    state = _match_names(state, saved)
    layouts = (state.layouts()[group] for group in (WEIGHTS, BUFFERS))
    lacking = {fold.second: fold.rows for layout in layouts for fold in layout.incomplete_folds()}
    if lacking:
        for name, tensor in saved.weights(ema=ema):
            if name in lacking and tensor[lacking[name] :].any():
                raise missing_bias_error(name, saved.path)
    write_model(state, tensors)


def restore(
    state: TensorState, checkpoint: Checkpoint, groups: Iterable[str], *, dtypes: bool = False
) -> None:
    """Restore the model and these groups. An EMA that the checkpoint lacks starts from its weights."""
    saved = CheckpointModel(checkpoint)
    fitted, stale = _match_names(state, saved), _stale_copies(state, saved)
    weights, specs = fitted.layouts()[WEIGHTS].stored, saved.specs()
    check_fit(weights, {name: specs[name] for name in weights}, saved.path, "the model", dtypes=dtypes)
    restore_state(fitted, checkpoint, groups, lambda: load_model(state, saved), dtypes=dtypes, stale=stale)


def restore_state(
    state: TensorState,
    checkpoint: Checkpoint,
    groups: Iterable[str],
    load: Callable[[], None],
    *,
    dtypes: bool = False,
    stale: Collection[str] = (),
) -> None:
    """Restore these groups, but for their `stale` tensors. `load` restores the model, after the checks."""
    groups = [group for group in groups if group != EMA or EMA in checkpoint.manifest.tensors]
    for group in groups:
        expected, saved = state.layouts()[group].stored, _without(checkpoint.specs(group), stale)
        check_fit(expected, saved, checkpoint.path, f"the state `{group}`", dtypes=dtypes)
    load()
    for group in groups:
        _load_group(state, checkpoint, group)
    if EMA not in groups:
        restart_average(state)


def _load_group(state: TensorState, checkpoint: Checkpoint, group: str) -> None:
    """Load one group of tensors. A sharded state reads only the files that have its rows."""
    layout = state.layouts()[group]
    tensors: Iterable[tuple[str, Array]] = checkpoint.tensors(group, lambda name: state.rows(group, name))
    if not layout.holds_gradients:
        tensors = fold_biases(layout.folds.values(), tensors)
    for name, tensor in tensors:
        if name in layout.stored:
            state.write(group, name, tensor)


def restart_average(state: TensorState) -> None:
    if EMA in state.layouts():
        for name in state.layouts()[EMA].native:
            state.put(EMA, name, state.get(WEIGHTS, name))

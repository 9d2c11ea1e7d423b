"""Converts tensors between a framework's native form and the stored form, which is torch's.

Checkpoints use torch's names and axis orders on every backend. A `TensorLayout` knows, for each native
tensor, its `StoredForm`: the stored name, and any transposition, flip, reshape or concatenation.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from unified_trainer.engine.recurrent import second_bias_of, torch_locations
from unified_trainer.utils.errors import InputError, quoted

Shape = tuple[int, ...]
Names = Mapping[str, Any]
"""A user's renaming of tensors and layers.

A value is the stored name or, for a tensor, a mapping with any of `name`, `transpose` (true, or an order of
axes) and `reshape`.
"""


class TensorSpec(NamedTuple):
    shape: Shape
    dtype: str


@dataclass(frozen=True)
class StoredForm:
    """The conversion of one native tensor to its stored form: transposed, then flipped, then reshaped."""

    name: str
    axes: Shape | None = None
    flip: Shape = ()
    shape: Shape | None = None
    part: int | None = None
    """The position among several native tensors that are concatenated along the first axis."""
    may_be_recurrent: bool = False
    """True if it may belong to a stock LSTM or GRU, which `TensorLayout.with_cells` then converts."""
    folded_rows: int = 0
    """The stored rows of a recurrent layer's first bias that stand for torch's second bias too."""
    unconverted: "StoredForm | None" = None
    """The form of a converted recurrent layer without that conversion, which earlier releases stored."""
    copies: tuple[str, ...] = ()
    """Further names under which earlier releases stored a layer that is used twice. The last was trained."""

    def transposed_shape(self, native: Shape) -> Shape:
        return native if self.axes is None else tuple(native[axis] for axis in self.axes)

    def stored_shape(self, native: Shape) -> Shape:
        return self.transposed_shape(native) if self.shape is None else self.shape


def resolve_name_clashes(forms: Mapping[str, StoredForm], trained: Collection[str]) -> dict[str, StoredForm]:
    """Fall back to native names where two tensors would get one name, or only some parts of one train."""
    by_stored_name = defaultdict(list)
    for name, form in forms.items():
        by_stored_name[form.name].append(name)
    resolved = dict(forms)
    for names in by_stored_name.values():
        parts = {forms[name].part for name in names} - {None}
        if len(names) > 1 and (len(parts) < len(names) or len({name in trained for name in names}) > 1):
            resolved |= {name: StoredForm(name) for name in names}
    return resolved


class BiasFold(NamedTuple):
    """The two biases of torch's recurrent layer, whose first `rows` a framework has only as their sum."""

    first: str
    second: str
    rows: int


class TensorLayout:
    """The tensors of one group, such as the weights, in their native and their stored forms."""

    def __init__(
        self,
        native: Mapping[str, TensorSpec],
        forms: Mapping[str, StoredForm] = {},
        holds_gradients: bool = False,
    ) -> None:
        self.native = dict(native)
        """The shapes and dtypes of the framework's tensors, by native name."""
        self.holds_gradients = holds_gradients
        """True for gradients and their moments, which both biases of a fold have in full."""
        self.forms = {name: forms.get(name) or StoredForm(name) for name in native}
        self._parts: dict[str, list[str]] = defaultdict(list)
        self.folds: dict[str, BiasFold] = {}
        """The folded biases, by the stored name of the second."""
        for name, form in self.forms.items():
            self._parts[form.name].append(name)
            if form.folded_rows:
                second = second_bias_of(form.name)
                self.folds[second] = BiasFold(form.name, second, form.folded_rows)
        self.stored = {name: self._stored_spec(name, parts) for name, parts in self._parts.items()}
        """The shapes and dtypes in a checkpoint, by stored name."""
        self.stored |= {second: self.stored[fold.first] for second, fold in self.folds.items()}

    def _stored_spec(self, name: str, parts: list[str]) -> TensorSpec:
        if len(parts) > 1 and len({self.forms[part].part for part in parts} - {None}) < len(parts):
            raise InputError(
                f"{quoted(parts)} would all be stored as `{name}`. Give them names of their own."
            )
        parts.sort(key=lambda part: self.forms[part].part or 0)
        shapes = [self.forms[part].stored_shape(self.native[part].shape) for part in parts]
        shape = shapes[0] if len(parts) == 1 else (sum(size[0] for size in shapes), *shapes[0][1:])
        return TensorSpec(shape, self.native[parts[0]].dtype)

    def native_names(self, name: str) -> list[str]:
        """Return the names of the native tensors that make up a stored one."""
        return self._parts[name]

    def subset(self, names: Iterable[str]) -> "TensorLayout":
        """Return the layout of the tensors with these native names."""
        return TensorLayout({name: self.native[name] for name in names}, self.forms, self.holds_gradients)

    def for_gradients(self) -> "TensorLayout":
        return TensorLayout(self.native, self.forms, holds_gradients=True)

    def with_cells(self) -> "TensorLayout":
        """Return the layout with its stock LSTM and GRU cells under torch's names."""
        forms = dict(self.forms)
        shapes = {form.name: self.stored[form.name].shape for form in forms.values() if form.may_be_recurrent}
        locations = dict(torch_locations(shapes, self.stored))
        for native_name, form in self.forms.items():
            if location := locations.get(form.name):
                forms[native_name] = replace(form, **location, unconverted=form)
        converted = resolve_name_clashes(forms, ())
        return TensorLayout(self.native, forms) if locations and converted == forms else self

    def without_cells(self) -> "TensorLayout":
        """Return the layout without converted cells, whose outputs no two frameworks divide alike."""
        return self.subset(name for name, form in self.forms.items() if form.unconverted is None)

    def incomplete_folds(self) -> list[BiasFold]:
        """Return the folds whose second bias has further rows that the framework lacks."""
        without_second = (fold for fold in self.folds.values() if not self._parts[fold.second])
        return [fold for fold in without_second if fold.rows < self.stored[fold.first].shape[0]]

    def doubled_rows(self) -> dict[str, int]:
        """Return how many leading rows of each native bias stand for two of torch's."""
        doubled = {}
        for fold in self.folds.values():
            left = fold.rows
            for native_name in self._parts[fold.first]:
                doubled[native_name] = min(left, self.native[native_name].shape[0])
                left -= doubled[native_name]
        return doubled

    def gather(self, name: str, get: Callable[[str], Any], xp: Any = np) -> Any:
        """Build a stored tensor from the native ones, which `get` returns. `xp` is their array module."""
        parts = []
        if fold := self.folds.get(name):
            first = self.gather(fold.first, get, xp)
            zeros = xp.zeros_like(first)
            parts.append((first if self.holds_gradients else zeros)[: fold.rows])
            if not self._parts[name]:
                parts.append(zeros[fold.rows :])
        for native_name in self._parts[name]:
            form, value = self.forms[native_name], get(native_name)
            value = value if form.axes is None else _permuted(value, form.axes)
            value = xp.flip(value, form.flip) if form.flip else value
            parts.append(value if form.shape is None else value.reshape(form.shape))
        return parts[0] if len(parts) == 1 else xp.concatenate(parts)

    def scatter(self, name: str, stored: Any) -> Iterator[tuple[str, Any]]:
        """Yield the native tensors that a stored one holds. Biases must have gone through `fold_biases`."""
        start = 0
        if name in self.folds:
            stored = stored[self.folds[name].rows :]
        for native_name in self._parts[name]:
            form, shape = self.forms[native_name], self.native[native_name].shape
            value = stored
            if len(self._parts[name]) > 1:
                value = stored[start : start + form.stored_shape(shape)[0]]
                start += len(value)
            value = value.reshape(form.transposed_shape(shape))
            value = np.flip(value, form.flip) if form.flip else value
            value = value if form.axes is None else _permuted(value, np.argsort(form.axes).tolist())
            yield native_name, value

    def renamed(self, names: Names | None, field: str = "names") -> "TensorLayout":
        """Return the layout under a user's renaming. A key may be a native name or a stored one."""
        if not isinstance(names, Mapping | None):
            raise InputError(f"`{field}` is {names!r}. Give a mapping from the model's names to stored ones.")
        names = names or {}
        unconverted = {native_name: form.unconverted or form for native_name, form in self.forms.items()}
        forms, used = dict(unconverted), set()
        for native_name, form in unconverted.items():
            if keys := [key for key in names if _within(form.name, key) or _within(native_name, key)]:
                used.update(keys)
                key, shape = max(keys, key=len), self.native[native_name].shape
                forms[native_name] = _rename(native_name, shape, form, key, names[key], field)
        if unused := [key for key in names if key not in used]:
            raise InputError(
                f"`{field}` has {quoted(unused)}, but the model has no such tensor or layer. It has: "
                f"{quoted(dict.fromkeys(form.name for form in unconverted.values()))}."
            )
        return TensorLayout(self.native, forms).with_cells()


def fold_biases(folds: Iterable[BiasFold], tensors: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Yield the weights of the same model, with each fold's sum in its first bias and zeros in its second."""
    fold_of = {name: fold for fold in folds for name in (fold.first, fold.second)}
    waiting = {}
    for name, tensor in tensors:
        if (fold := fold_of.get(name)) is None:
            yield name, tensor
            continue
        waiting[name] = np.array(tensor)
        if fold.first in waiting and fold.second in waiting:
            first, second = waiting.pop(fold.first), waiting.pop(fold.second)
            first[: fold.rows] += second[: fold.rows]
            second[: fold.rows] = 0
            yield from ((fold.first, first), (fold.second, second))
    yield from waiting.items()


def _permuted(value: Any, axes: Iterable[int]) -> Any:
    """Reorder the axes of any framework's array. torch's `transpose` only swaps two."""
    return (value.permute if hasattr(value, "permute") else value.transpose)(tuple(axes))


def _within(name: str, key: object) -> bool:
    return name == key or name.startswith(f"{key}.")


def _rename(native: str, shape: Shape, form: StoredForm, key: str, target: Any, field: str) -> StoredForm:
    """Return a tensor's form under the entry `key: target` of a user's renaming."""
    is_tensor = key in (native, form.name)
    if isinstance(target, str):
        if is_tensor:
            return replace(form, name=target)
        if _within(form.name, key):
            rest = form.name.removeprefix(key)
        else:  # The layer's native name differs from its stored one, and the tensor's last word may too.
            rest = f"{native.rpartition('.')[0].removeprefix(key)}.{form.name.rpartition('.')[2]}"
        return replace(form, name=(target + rest).removeprefix("."))
    if not (is_tensor and isinstance(target, Mapping) and set(target) <= {"name", "transpose", "reshape"}):
        raise InputError(
            f"`{field}` maps `{key}` to {target!r}. Give a name or, for one tensor, a mapping with any of "
            "`name`, `transpose` and `reshape`."
        )
    form = replace(form, name=str(target.get("name", form.name)))
    if (order := target.get("transpose")) is not None:
        axes = order
        if isinstance(order, bool):
            axes = range(len(shape))[::-1] if order else range(len(shape))
        if not _are_sizes(axes) or sorted(axes) != list(range(len(shape))):
            raise InputError(
                f"`{field}` transposes `{key}` by {order!r}, but its shape is {shape}. Give true, or an "
                f"order of its {len(shape)} axes."
            )
        form = StoredForm(form.name, tuple(axes), part=form.part)
    if (new_shape := target.get("reshape")) is not None:
        if not _are_sizes(new_shape) or math.prod(new_shape) != math.prod(shape):
            raise InputError(
                f"`{field}` reshapes `{key}` to {new_shape!r}, which its shape, {shape}, does not fill."
            )
        form = replace(form, shape=tuple(new_shape))
    return form


def _are_sizes(values: Any) -> bool:
    return isinstance(values, list | tuple | range) and all(type(n) is int and n >= 0 for n in values)

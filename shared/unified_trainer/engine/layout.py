"""Between a framework's own names and layouts of tensors, and torch's, which checkpoints use."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from unified_trainer.engine.recurrent import second_bias_of, torch_locations
from unified_trainer.utils.errors import InputError, listed

Shape = tuple[int, ...]
Names = Mapping[str, Any]
"""A user's mapping. A key is a tensor or a layer. A value is its stored name, or for a tensor a mapping with
any of `name`, `transpose` (true, or an order of axes) and `reshape`."""


class TensorSpec(NamedTuple):
    shape: Shape
    dtype: str


@dataclass(frozen=True)
class StoredForm:
    """How one of a framework's tensors is stored: transposed, then flipped, then reshaped."""

    name: str
    axes: Shape | None = None
    flip: Shape = ()
    shape: Shape | None = None
    part: int | None = None
    """Tensors that are parts of one name are joined along the first axis, in this order."""
    may_recur: bool = False
    """Whether it may belong to a stock LSTM or GRU, which `TensorLayout.with_cells` then converts."""
    folded_rows: int = 0
    """For a recurrent layer's first bias, how many stored rows stand for torch's second bias too."""
    plain: "StoredForm | None" = None
    """For a converted recurrent layer, the form without that conversion, which earlier releases stored."""
    copies: tuple[str, ...] = ()
    """Further names under which earlier releases stored a layer that is used twice. The last was trained."""

    def turned(self, own: Shape) -> Shape:
        return own if self.axes is None else tuple(own[axis] for axis in self.axes)

    def stored(self, own: Shape) -> Shape:
        return self.turned(own) if self.shape is None else self.shape


def without_clashes(forms: Mapping[str, StoredForm], trained: Collection[str]) -> dict[str, StoredForm]:
    """Tensors keep their own names if two would be stored under one, or if only some of one's parts train."""
    alike = defaultdict(list)
    for name, form in forms.items():
        alike[form.name].append(name)

    def fits(names: list[str]) -> bool:
        parts = {forms[name].part for name in names} - {None}
        return len(names) == 1 or (len(parts) == len(names) and len({name in trained for name in names}) == 1)

    return {name: form if fits(alike[form.name]) else StoredForm(name) for name, form in forms.items()}


class BiasFold(NamedTuple):
    """torch's two biases of a recurrent layer, whose first `rows` a framework has only as their sum."""

    first: str
    second: str
    rows: int


class TensorLayout:
    """With `of_gradients` it is for gradients or their moments, which both biases of a fold have in full."""

    def __init__(
        self,
        own: Mapping[str, TensorSpec],
        forms: Mapping[str, StoredForm] = {},
        *,
        of_gradients: bool = False,
    ) -> None:
        self.own, self.of_gradients = dict(own), of_gradients
        self.forms = {name: forms.get(name) or StoredForm(name) for name in own}
        self._parts: dict[str, list[str]] = defaultdict(list)
        for name, form in self.forms.items():
            self._parts[form.name].append(name)
        self.stored = {name: self._joined(name, parts) for name, parts in self._parts.items()}
        self.folds = {
            second_bias_of(form.name): BiasFold(form.name, second_bias_of(form.name), form.folded_rows)
            for form in self.forms.values()
            if form.folded_rows
        }
        """By the name of the second bias."""
        self.stored |= {second: self.stored[fold.first] for second, fold in self.folds.items()}

    def _joined(self, name: str, parts: list[str]) -> TensorSpec:
        if len(parts) > 1 and len({self.forms[part].part for part in parts} - {None}) < len(parts):
            raise InputError(
                f"{listed(parts)} would all be stored as `{name}`. Give them names of their own."
            )
        parts.sort(key=lambda part: self.forms[part].part or 0)
        shapes = [self.forms[part].stored(self.own[part].shape) for part in parts]
        shape = shapes[0] if len(parts) == 1 else (sum(one[0] for one in shapes), *shapes[0][1:])
        return TensorSpec(shape, self.own[parts[0]].dtype)

    def parts_of(self, name: str) -> list[str]:
        """The own names of a stored tensor."""
        return self._parts[name]

    def only(self, names: Iterable[str]) -> "TensorLayout":
        """For some of the own names."""
        return TensorLayout(
            {name: self.own[name] for name in names}, self.forms, of_gradients=self.of_gradients
        )

    def for_gradients(self) -> "TensorLayout":
        return TensorLayout(self.own, self.forms, of_gradients=True)

    def with_cells(self) -> "TensorLayout":
        """Return the layout with its stock LSTM and GRU cells under torch's names."""
        shapes = {form.name: self.stored[form.name].shape for form in self.forms.values() if form.may_recur}
        places, forms = torch_locations(shapes, self.stored), dict(self.forms)
        for own_name, form in self.forms.items():
            if place := places.get(form.name):
                forms[own_name] = replace(form, **place._asdict(), plain=form)
        converted = without_clashes(forms, ())
        return TensorLayout(self.own, forms) if places and converted == forms else self

    def without_cells(self) -> "TensorLayout":
        """Return the layout without converted cells, whose outputs no two frameworks divide alike."""
        return self.only(name for name, form in self.forms.items() if form.plain is None)

    def lacking_rows(self) -> list[BiasFold]:
        """Return the folds whose second bias has further rows that the framework lacks."""
        folds = self.folds.values()
        return [
            fold
            for fold in folds
            if fold.rows < self.stored[fold.first].shape[0] and not self._parts[fold.second]
        ]

    def doubled_rows(self) -> dict[str, int]:
        """Return how many leading rows of each own bias stand for two of torch's."""
        doubled = {}
        for fold in self.folds.values():
            left = fold.rows
            for own_name in self._parts[fold.first]:
                doubled[own_name] = min(left, self.own[own_name].shape[0])
                left -= doubled[own_name]
        return doubled

    def gather(self, name: str, get: Callable[[str], Any], xp: Any = np) -> Any:
        """A stored tensor from the own ones. `xp` is their array module."""
        parts = []
        if fold := self.folds.get(name):
            first = self.gather(fold.first, get, xp)
            zeros = xp.zeros_like(first)
            parts.append((first if self.of_gradients else zeros)[: fold.rows])
            if not self._parts[name]:
                parts.append(zeros[fold.rows :])
        for own_name in self._parts[name]:
            form, value = self.forms[own_name], get(own_name)
            value = value if form.axes is None else _permuted(value, form.axes)
            value = xp.flip(value, form.flip) if form.flip else value
            parts.append(value if form.shape is None else value.reshape(form.shape))
        return parts[0] if len(parts) == 1 else xp.concatenate(parts)

    def scatter(self, name: str, stored: Any) -> Iterator[tuple[str, Any]]:
        """Yield the own tensors that a stored one holds. Biases must have gone through `folded`."""
        start = 0
        if name in self.folds:
            stored = stored[self.folds[name].rows :]
        for own_name in self._parts[name]:
            form, own, value = self.forms[own_name], self.own[own_name].shape, stored
            if len(self._parts[name]) > 1:
                value = stored[start : (start := start + form.stored(own)[0])]
            value = value.reshape(form.turned(own))
            value = np.flip(value, form.flip) if form.flip else value
            yield own_name, value if form.axes is None else _permuted(value, np.argsort(form.axes).tolist())

    def renamed(self, names: Names | None, field: str = "names") -> "TensorLayout":
        """With a user's mapping. A key may be a name as the model has it, or as it would be stored."""
        if not isinstance(names, Mapping | None):
            raise InputError(f"`{field}` is {names!r}. Give a mapping from the model's names to stored ones.")
        plain = {own_name: form.plain or form for own_name, form in self.forms.items()}
        forms, used = dict(plain), set()
        for own_name, form in plain.items():
            keys = [key for key in names or () if _within(form.name, key) or _within(own_name, key)]
            used.update(keys)
            if names and keys:
                key = max(keys, key=len)
                forms[own_name] = _mapped(own_name, self.own[own_name].shape, form, key, names[key], field)
        if unused := [key for key in names or () if key not in used]:
            raise InputError(
                f"`{field}` has {listed(unused)}, but the model has no such tensor or layer. It has: "
                f"{listed(dict.fromkeys(form.name for form in plain.values()))}."
            )
        return TensorLayout(self.own, forms).with_cells()


def folded(folds: Iterable[BiasFold], tensors: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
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
    """torch's `transpose` only swaps two axes."""
    return (value.permute if hasattr(value, "permute") else value.transpose)(tuple(axes))


def _within(name: str, key: object) -> bool:
    return name == key or name.startswith(f"{key}.")


def _mapped(own_name: str, own: Shape, form: StoredForm, key: str, target: Any, field: str) -> StoredForm:
    is_tensor = key in (own_name, form.name)
    if isinstance(target, str):
        if is_tensor:
            return replace(form, name=target)
        if _within(form.name, key):
            rest = form.name.removeprefix(key)
        else:  # The layer's own name differs from its stored one, and the tensor's last word may too.
            rest = f"{own_name.rpartition('.')[0].removeprefix(key)}.{form.name.rpartition('.')[2]}"
        return replace(form, name=(target + rest).removeprefix("."))
    if not (is_tensor and isinstance(target, Mapping) and set(target) <= {"name", "transpose", "reshape"}):
        raise InputError(
            f"`{field}` maps `{key}` to {target!r}. Give a name or, for one tensor, a mapping with any of "
            "`name`, `transpose` and `reshape`."
        )
    form = replace(form, name=str(target.get("name", form.name)))
    if (order := target.get("transpose")) is not None:
        axes = range(len(own))[:: -1 if order else 1] if isinstance(order, bool) else order
        if not _are_numbers(axes) or sorted(axes) != list(range(len(own))):
            raise InputError(
                f"`{field}` transposes `{key}` by {order!r}, but its shape is {own}. Give true, or an order "
                f"of its {len(own)} axes."
            )
        form = StoredForm(form.name, tuple(axes), part=form.part)
    if (shape := target.get("reshape")) is not None:
        if not _are_numbers(shape) or math.prod(shape) != math.prod(own):
            raise InputError(
                f"`{field}` reshapes `{key}` to {shape!r}, which its shape, {own}, does not fill."
            )
        form = replace(form, shape=tuple(shape))
    return form


def _are_numbers(values: Any) -> bool:
    return isinstance(values, list | tuple | range) and all(type(one) is int and one >= 0 for one in values)

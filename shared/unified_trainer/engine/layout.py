"""Between a framework's own names and layouts of tensors, and torch's, which checkpoints use."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from unified_trainer.errors import InputError, listed

Shape = tuple[int, ...]
Names = Mapping[str, Any]
"""A user's mapping. A key is a tensor or a layer. A value is its stored name, or for a tensor a mapping with
any of `name`, `transpose` (true, or an order of axes) and `reshape`."""


class Spec(NamedTuple):
    shape: Shape
    dtype: str


@dataclass(frozen=True)
class Form:
    """How one of a framework's tensors is stored: transposed, then flipped, then reshaped."""

    name: str
    axes: Shape | None = None
    flip: Shape = ()
    shape: Shape | None = None
    part: int | None = None
    """Tensors that are parts of one name are joined along the first axis, in this order."""

    def turned(self, own: Shape) -> Shape:
        return own if self.axes is None else tuple(own[axis] for axis in self.axes)

    def stored(self, own: Shape) -> Shape:
        return self.turned(own) if self.shape is None else self.shape


def without_clashes(forms: Mapping[str, Form], trained: Collection[str]) -> dict[str, Form]:
    """Tensors keep their own names if two would be stored under one, or if only some of one's parts train."""
    alike = defaultdict(list)
    for name, form in forms.items():
        alike[form.name].append(name)

    def fits(names: list[str]) -> bool:
        parts = {forms[name].part for name in names} - {None}
        return len(names) == 1 or (len(parts) == len(names) and len({name in trained for name in names}) == 1)

    return {name: form if fits(alike[form.name]) else Form(name) for name, form in forms.items()}


class Layout:
    def __init__(self, own: Mapping[str, Spec], forms: Mapping[str, Form] = {}) -> None:
        self.own = dict(own)
        self.forms = {name: forms.get(name) or Form(name) for name in own}
        self._parts: dict[str, list[str]] = defaultdict(list)
        for name, form in self.forms.items():
            self._parts[form.name].append(name)
        self.stored = {name: self._joined(name, parts) for name, parts in self._parts.items()}

    def _joined(self, name: str, parts: list[str]) -> Spec:
        if len(parts) > 1 and len({self.forms[part].part for part in parts} - {None}) < len(parts):
            raise InputError(
                f"{listed(parts)} would all be stored as `{name}`. Give them names of their own."
            )
        parts.sort(key=lambda part: self.forms[part].part or 0)
        shapes = [self.forms[part].stored(self.own[part].shape) for part in parts]
        shape = shapes[0] if len(parts) == 1 else (sum(one[0] for one in shapes), *shapes[0][1:])
        return Spec(shape, self.own[parts[0]].dtype)

    def parts_of(self, name: str) -> list[str]:
        """The own names of a stored tensor."""
        return self._parts[name]

    def only(self, names: Iterable[str]) -> "Layout":
        """For some of the own names."""
        return Layout({name: self.own[name] for name in names}, self.forms)

    def gather(self, name: str, get: Callable[[str], Any], xp: Any = np) -> Any:
        """A stored tensor from the own ones. `xp` is their array module."""
        parts = []
        for own_name in self._parts[name]:
            form, value = self.forms[own_name], get(own_name)
            value = value if form.axes is None else _permuted(value, form.axes)
            value = xp.flip(value, form.flip) if form.flip else value
            parts.append(value if form.shape is None else value.reshape(form.shape))
        return parts[0] if len(parts) == 1 else xp.concatenate(parts)

    def scatter(self, name: str, stored: Any) -> Iterator[tuple[str, Any]]:
        """The own tensors that a stored one holds."""
        start = 0
        for own_name in self._parts[name]:
            form, own, value = self.forms[own_name], self.own[own_name].shape, stored
            if len(self._parts[name]) > 1:
                value = stored[start : (start := start + form.stored(own)[0])]
            value = value.reshape(form.turned(own))
            value = np.flip(value, form.flip) if form.flip else value
            yield own_name, value if form.axes is None else _permuted(value, np.argsort(form.axes).tolist())

    def renamed(self, names: Names | None, field: str = "names") -> "Layout":
        """With a user's mapping. A key may be a name as the model has it, or as it would be stored."""
        if not isinstance(names, Mapping | None):
            raise InputError(f"`{field}` is {names!r}. Give a mapping from the model's names to stored ones.")
        forms, used = dict(self.forms), set()
        for own_name, form in self.forms.items():
            keys = [key for key in names or () if _within(form.name, key) or _within(own_name, key)]
            used.update(keys)
            if names and keys:
                key = max(keys, key=len)
                forms[own_name] = _mapped(own_name, self.own[own_name].shape, form, key, names[key], field)
        if unused := [key for key in names or () if key not in used]:
            raise InputError(
                f"`{field}` has {listed(unused)}, but the model has no such tensor or layer. It has: "
                f"{listed(self.stored)}."
            )
        return Layout(self.own, forms)


def _permuted(value: Any, axes: Iterable[int]) -> Any:
    """torch's `transpose` only swaps two axes."""
    return (value.permute if hasattr(value, "permute") else value.transpose)(tuple(axes))


def _within(name: str, key: object) -> bool:
    return name == key or name.startswith(f"{key}.")


def _mapped(own_name: str, own: Shape, form: Form, key: str, target: Any, field: str) -> Form:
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
        form = Form(form.name, tuple(axes), part=form.part)
    if (shape := target.get("reshape")) is not None:
        if not _are_numbers(shape) or math.prod(shape) != math.prod(own):
            raise InputError(
                f"`{field}` reshapes `{key}` to {shape!r}, which its shape, {own}, does not fill."
            )
        form = replace(form, shape=tuple(shape))
    return form


def _are_numbers(values: Any) -> bool:
    return isinstance(values, list | tuple | range) and all(type(one) is int and one >= 0 for one in values)

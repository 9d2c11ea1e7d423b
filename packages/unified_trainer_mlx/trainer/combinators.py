"""Plain modules that combine others."""

import functools
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from unified_trainer.schema.types import is_integer
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.user_code import bind_context

Layer = Callable[..., Any]


def _check_layers(owner: nn.Module, layers: tuple[Layer, ...]) -> list[Layer]:
    if not layers or not all(callable(layer) and not isinstance(layer, type) for layer in layers):
        raise TypeError(f"`{type(owner).__name__}` takes one or more modules or functions, not {layers!r}.")
    return list(layers)


class Residual(nn.Module):
    """`x + module(x)`. Several modules run in a row."""

    def __init__(self, *modules: Layer) -> None:
        super().__init__()
        self.module = nn.Sequential(*modules) if len(_check_layers(self, modules)) > 1 else modules[0]

    def __call__(self, x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        return x + self.module(x, *args, **kwargs)


class Branch(nn.Module):
    """A module that returns the list of what each of its modules makes of the same input."""

    def __init__(self, *modules: Layer) -> None:
        super().__init__()
        self.branches = _check_layers(self, modules)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return [branch(*args, **kwargs) for branch in self.branches]


class _Join(nn.Module):
    """The base of modules that join their modules' outputs or, if they have none, a `Branch`'s list."""

    def __init__(self, *modules: Layer) -> None:
        super().__init__()
        self.branches = _check_layers(self, modules) if modules else []

    def _inputs(self, *args: Any, **kwargs: Any) -> list[mx.array]:
        if self.branches:
            return [branch(*args, **kwargs) for branch in self.branches]
        return list(args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args)


class Concat(_Join):
    """Concatenates its modules' outputs or, if it has none, the list that it is given."""

    def __init__(self, *modules: Layer, axis: int = -1) -> None:
        super().__init__(*modules)
        self.axis = axis

    def __call__(self, *args: Any, **kwargs: Any) -> mx.array:
        return mx.concatenate(self._inputs(*args, **kwargs), self.axis)


class Sum(_Join):
    """Adds up its modules' outputs or, if it has none, the list that it is given."""

    def __call__(self, *args: Any, **kwargs: Any) -> mx.array:
        return functools.reduce(mx.add, self._inputs(*args, **kwargs))


def stack(n: int, factory: Callable[..., nn.Module]) -> nn.Sequential:
    """Return `n` modules in a row, each with weights of its own. `factory` may take the `index`."""
    if not (is_integer(n) and n >= 0):
        raise InputError(f"`stack` takes a whole number from 0 on, not {n!r}.")
    if isinstance(factory, nn.Module):
        raise TypeError("`stack` needs a new module each time. Give a function, as in `lambda: Block()`.")
    make = bind_context(factory, ("index",), "The factory of `stack`", subject_is_optional=True)
    layers = [make({"index": index}) for index in range(n)]
    if len({id(layer) for layer in layers}) < n:
        raise InputError("The factory of `stack` gave one module twice. Make a new one in each call.")
    return nn.Sequential(*layers)

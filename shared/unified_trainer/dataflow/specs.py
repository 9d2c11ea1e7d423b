"""Turns a collate or bind spec into a function of a batch's context."""

from collections.abc import Callable, Mapping
from typing import Any

from unified_trainer.utils.callables import BATCH_KEYS, Context, bind_context
from unified_trainer.utils.errors import DataflowError
from unified_trainer.utils.numbers import is_integer
from unified_trainer.utils.trees import describe

Spec = str | Mapping[str, Any] | Callable[..., Any]
Collate = Callable[[Context], Any]


def _x(batch: Any) -> Any:
    return {"x": batch}


def _xy(batch: Any) -> Any:
    if isinstance(batch, Mapping) and "x" in batch and "y" in batch:
        return batch
    if isinstance(batch, tuple | list) and len(batch) == 2:
        return {"x": batch[0], "y": batch[1]}
    raise DataflowError(
        f"`xy` takes a pair, or a mapping with `x` and `y`, but the batch is {describe(batch)}. "
        "Pick the parts with a mapping, as in {'x': KEY, 'y': KEY}."
    )


def _auto(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return _x(batch["x"]) if "x" in batch and "y" not in batch else batch
    return _xy(batch) if isinstance(batch, tuple | list) and len(batch) >= 2 else _x(batch)


BUILT_IN = {"x": _x, "xy": _xy, "auto": _auto}


def compile_spec(spec: Any, option: str) -> Collate:
    """Check a spec and return its function. A `Dataflow` has looked up any name that is not built in."""
    if isinstance(spec, str):
        return lambda context: BUILT_IN[spec](context["batch"])
    if isinstance(spec, Mapping) and not callable(spec):
        selectors = {name: _selector(name, selector, option) for name, selector in spec.items()}
        return lambda context: {name: select(context) for name, select in selectors.items()}
    if callable(spec):
        return bind_context(spec, BATCH_KEYS, f"`{option}`")
    raise DataflowError(
        f"`{option}` is {spec!r}. Give `x`, `xy`, `auto`, a registered name, a mapping or a function."
    )


def _selector(name: Any, selector: Any, option: str) -> Collate:
    if not isinstance(name, str):
        raise DataflowError(f"`{option}` has the key {name!r}, but its keys name arguments. Give a text.")
    if callable(selector):
        return bind_context(selector, BATCH_KEYS, f"The selector for `{name}` in `{option}`")
    path = tuple(selector) if isinstance(selector, tuple | list) else (selector,)
    if not path or not all(isinstance(key, str) or is_integer(key) for key in path):
        raise DataflowError(
            f"`{option}` selects `{name}` with {selector!r}. Give a key, an index, a path of at least one of "
            "them, or a function."
        )

    def select(context: Context) -> Any:
        value = context["batch"]
        for depth, key in enumerate(path):
            if not _contains(value, key):
                reached = "batch" + "".join(f"[{step!r}]" for step in path[:depth])
                raise DataflowError(
                    f"`{option}` selects `{name}` with {selector!r}, but {reached} has no "
                    f"{'key' if isinstance(key, str) else 'index'} {key!r}: it is {describe(value)}."
                )
            value = value[key]
        return value

    return select


def _contains(value: Any, key: Any) -> bool:
    if isinstance(key, str):
        return isinstance(value, Mapping) and key in value
    return isinstance(value, tuple | list) and -len(value) <= key < len(value)

"""Encodes Python's plain values as strict JSON. This is a stored format, and nothing in it names code."""

import base64
import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from unified_trainer.utils.errors import InputError
from unified_trainer.utils.trees import describe, is_array

_TAG = "$"


def encode(value: Any, path: str, keep_tensor: Callable[[str, Any], None] | None = None) -> Any:
    """Return a value as JSON, with `{"$": [kind, content]}` for what JSON lacks.

    Arrays go to `keep_tensor`, under their paths.
    """

    def inner(key: object, item: Any) -> Any:
        return encode(item, f"{path}.{key}".removeprefix("."), keep_tensor)

    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {_TAG: ["float", repr(value)]}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        return {_TAG: ["bytes", base64.b64encode(value).decode()]}
    if isinstance(value, list | tuple):
        items = [inner(index, item) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {_TAG: ["tuple", items]}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and key != _TAG for key in value) and not isinstance(value, Counter):
            return {key: inner(key, item) for key, item in value.items()}
        pairs = [[encode(key, path), inner(key, item)] for key, item in value.items()]
        return {_TAG: ["counter" if isinstance(value, Counter) else "pairs", pairs]}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {_TAG: ["numpy", [value.dtype.name, inner("values", value.tolist())]]}
    if is_array(value) and keep_tensor:
        keep_tensor(path, value)
        return {_TAG: ["tensor", path]}
    raise InputError(
        f"`{path}` is {describe(value)}, which a checkpoint cannot hold: it stores numbers, texts, bytes, "
        "lists and mappings, and never a pickle."
    )


def decode(value: Any, tensor: Callable[[str], Any] | None = None) -> Any:
    if isinstance(value, list):
        return [decode(item, tensor) for item in value]
    if not isinstance(value, dict):
        return value
    if _TAG not in value:
        return {key: decode(item, tensor) for key, item in value.items()}
    kind, content = value[_TAG][0], decode(value[_TAG][1], tensor)
    readers: dict[str, Any] = {
        "float": float,
        "bytes": base64.b64decode,
        "tuple": tuple,
        "pairs": dict,
        "counter": lambda pairs: Counter(dict(pairs)),
        "numpy": lambda both: np.array(both[1], both[0]),
        "tensor": tensor,
    }
    return readers[kind](content)

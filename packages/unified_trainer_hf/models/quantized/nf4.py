"""bitsandbytes' NF4. The flattened matrix is cut into blocks, and a byte's first code is its high half.

`X.absmax` has each block's scale. Double quantization stores those as codes of 8 bits in turn.
"""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from unified_trainer.engine.protocol import Array
from unified_trainer.models.packed import PackedFormat
from unified_trainer_hf.models.files import StoredTensor, quantized_error
from unified_trainer_hf.models.quantized.matrix import (
    FLOATS,
    FolderTensors,
    PackedParts,
    QuantizedMatrix,
    Scheme,
    blocks_in,
    is_count,
)

_NEGATIVE = (-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036)
_POSITIVE = (0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0)
NF4_TABLE = tuple(np.array([*_NEGATIVE, 0, *_POSITIVE], np.float32).tolist())
_STATE, _MAX_STATE_BYTES = ".quant_state.bitsandbytes__", 4096


class Nf4(Scheme):
    name = "bitsandbytes' NF4"

    def __init__(self, settings: Mapping[str, Any], path: Path) -> None:
        super().__init__(settings, path)
        if not (settings.get("load_in_4bit") or settings.get("_load_in_4bit")):
            raise quantized_error(path, "bitsandbytes' `int8`")
        if (kind := settings.get("bnb_4bit_quant_type", "fp4")) != "nf4":
            raise quantized_error(path, f"bitsandbytes' `{kind!s:.40}`")

    def owner(self, tensor: StoredTensor) -> str | None:
        name, is_state, kind = tensor.name.partition(_STATE)
        if is_state and kind != "nf4":
            raise quantized_error(self.path, f"bitsandbytes' `{kind}`, in `{name}`")
        if is_state or (name.endswith(".weight") and tensor.spec.dtype == "uint8"):
            return name
        return name.removesuffix(".absmax") if name.endswith(".absmax") else None

    def matrix(self, name: str, tensors: FolderTensors) -> QuantizedMatrix:
        state = _read_state(tensors.take(f"{name}{_STATE}nf4", ["uint8"]), tensors)
        shape, block = tuple(state["shape"]), state["blocksize"]
        size, group = math.prod(shape), math.gcd(shape[-1], block)  # A block may go on in the next row.
        codes = tensors.take(name, ["uint8", "int8", *FLOATS])  # `quant_storage` only labels the bytes.
        if codes.nbytes != blocks_in(size, 2):
            raise tensors.damaged(f"`{name}` has {codes.nbytes:,} bytes, but its state claims {shape}")
        table = tensors.take(f"{name}.quant_map", ["float32"], (16,))
        if not np.allclose(table.read(), NF4_TABLE, rtol=0, atol=1e-6):
            raise tensors.damaged(f"`{table.name}` does not hold NF4's values")
        read_scales = _scales(name, state, blocks_in(size, block), tensors)

        def load() -> PackedParts:
            stream = codes.read().reshape(-1).view(np.uint8)
            scales = read_scales()[np.arange(0, size, group) // block]
            return (stream << 4) | (stream >> 4), scales.reshape(*shape[:-1], -1), None

        return QuantizedMatrix(name, shape, PackedFormat(4, group, "float32", NF4_TABLE), load)


def _read_state(tensor: StoredTensor, tensors: FolderTensors) -> dict[str, Any]:
    try:
        state = json.loads(tensor.read().tobytes()) if tensor.nbytes <= _MAX_STATE_BYTES else None
    except (ValueError, RecursionError):
        state = None
    if not isinstance(state, dict):
        raise tensors.damaged(f"`{tensor.name}` holds no settings in JSON")
    shape, offset = state.get("shape"), state.get("nested_offset")
    usable = {
        "quant_type": state.get("quant_type") == "nf4",
        "shape": isinstance(shape, list) and len(shape) == 2 and all(map(is_count, shape)),
        "blocksize": is_count(state.get("blocksize")),
    }
    if any(key.startswith("nested_") for key in state):
        usable["nested_blocksize"] = is_count(state.get("nested_blocksize"))
        usable["nested_offset"] = isinstance(offset, int | float) and abs(offset) < 1e38
        usable["nested_dtype"] = state.get("nested_dtype") == "float32"
    if key := next((key for key, is_usable in usable.items() if not is_usable), None):
        raise tensors.damaged(f"`{tensor.name}` has no usable `{key}`")
    return state


def _scales(name: str, state: Mapping[str, Any], count: int, tensors: FolderTensors) -> Callable[[], Array]:
    """Return a function that gives the scales of `count` blocks."""
    if not (block := state.get("nested_blocksize")):
        return tensors.take(f"{name}.absmax", ["float32"], (count,)).read
    codes = tensors.take(f"{name}.absmax", ["uint8"], (count,))
    table = tensors.take(f"{name}.nested_quant_map", ["float32"], (256,))
    scales = tensors.take(f"{name}.nested_absmax", ["float32"], (blocks_in(count, block),))
    offset = np.float32(state["nested_offset"])
    return lambda: table.read()[codes.read()] * scales.read()[np.arange(count) // block] + offset

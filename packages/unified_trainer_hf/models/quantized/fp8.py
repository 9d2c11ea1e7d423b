"""Block-scaled FP8. `X` is e4m3, and is multiplied by `X_scale_inv`, which has a value for each block."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from unified_trainer.models.packed import PackedFormat
from unified_trainer.utils.dtypes import numpy_dtype
from unified_trainer_hf.models.files import StoredTensor, quantized_error
from unified_trainer_hf.models.quantized.matrix import (
    FLOATS,
    FolderTensors,
    PackedParts,
    QuantizedMatrix,
    Scheme,
    blocks_in,
    by_group,
    is_count,
)
from unified_trainer_hf.models.quantized.mxfp4 import powers_of_two

_E4M3, _SCALES = "float8_e4m3fn", "_scale_inv"
_TABLE = tuple(np.arange(256, dtype=np.uint8).view(numpy_dtype(_E4M3)).astype(np.float32).tolist())


class Fp8(Scheme):
    name = "block-scaled FP8"
    is_out_by_in = False

    def __init__(self, settings: Mapping[str, Any], path: Path) -> None:
        super().__init__(settings, path)
        if (block := settings.get("weight_block_size")) is None:
            raise quantized_error(path, "`fp8` without `weight_block_size`")
        for key, usual in (("activation_scheme", "dynamic"), ("fmt", "e4m3")):
            if (settings.get(key) or usual) != usual:
                raise quantized_error(path, f"`fp8` with `{key}`: {settings[key]!r:.40}")
        if not (isinstance(block, list) and len(block) == 2 and all(map(is_count, block))):
            raise self.unusable("weight_block_size", block)
        self._block: list[int] = block

    def owner(self, tensor: StoredTensor) -> str | None:
        is_part = tensor.name.endswith(_SCALES) or tensor.spec.dtype == _E4M3
        return tensor.name.removesuffix(_SCALES) if is_part else None

    def matrix(self, name: str, tensors: FolderTensors) -> QuantizedMatrix:
        codes = tensors.take_matrix(name, [_E4M3])
        scales = tensors.take(name + _SCALES, [*FLOATS, "float8_e8m0fnu", "uint8"])
        (*experts, rows, columns), (height, width) = codes.spec.shape, self._block
        if scales.spec.shape != (*experts, blocks_in(rows, height), blocks_in(columns, width)):
            found = f"the shape {scales.spec.shape} for a matrix of {codes.spec.shape}"
            raise tensors.disagrees(scales.name, found, f"blocks of {height} by {width}")
        are_floats = scales.spec.dtype in FLOATS

        def load() -> PackedParts:
            in_rows = by_group(scales.read() if are_floats else powers_of_two(scales), columns, width)
            return codes.read().view(np.uint8), in_rows[..., np.arange(rows) // height, :], None

        dtype = scales.spec.dtype if are_floats else "bfloat16"
        format = PackedFormat(8, math.gcd(columns, width), dtype, _TABLE)
        return QuantizedMatrix(name, codes.spec.shape, format, load)

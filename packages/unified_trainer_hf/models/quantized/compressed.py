"""compressed-tensors' int4. A weight is `(code - zero) * scale`, where the zero is 8 unless it is stored.

`X_packed` has the codes in our own order. `X_zero_point` has the zeros, packed along the other axis.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from unified_trainer.engine.protocol import Array
from unified_trainer.models.packed import PackedFormat, pack_codes, unpack_codes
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

_FORMAT, _IN_A_WORD = "pack-quantized", 8
_WEIGHTS = {
    "type": ("int",),
    "num_bits": (4,),
    "strategy": ("group", "channel"),
    "actorder": (None, False, "weight", "static"),  # These reorder only while they quantize.
    "dynamic": (None, False),
    "symmetric": (True, False),
}
"""The settings of the weights, with the values that we compute."""


class Compressed(Scheme):
    name = "compressed-tensors' int4"
    is_out_by_in = False

    def __init__(self, settings: Mapping[str, Any], path: Path) -> None:
        super().__init__(settings, path)
        self._require(settings, {"format": (_FORMAT,), "kv_cache_scheme": (None,)})
        self._require(settings, {"transform_config": (None, {})})
        if isinstance(sparsity := settings.get("sparsity_config"), dict) and sparsity:
            self._require({"sparsity_config": sparsity.get("format")}, {"sparsity_config": ("dense",)})
        groups = settings.get("config_groups")
        if not (isinstance(groups, dict) and groups):
            raise self.unusable("config_groups", groups)
        self._kinds = [self._kind(group) for group in groups.values()]

    def _kind(self, group: Any) -> tuple[int | None, bool]:
        """Return the size of the groups, or None for whole rows, and whether the zeros are stored."""
        if not (isinstance(group, dict) and isinstance(weights := group.get("weights"), dict)):
            raise self.unusable("config_groups", group)
        self._require(group, {"input_activations": (None,), "output_activations": (None,)})
        self._require(group, {"format": (None, _FORMAT)})
        self._require(weights, _WEIGHTS)
        if (is_grouped := weights["strategy"] == "group") and not is_count(weights.get("group_size")):
            raise self.unusable("group_size", weights.get("group_size"))
        return weights["group_size"] if is_grouped else None, not weights["symmetric"]

    def _require(self, settings: Mapping[str, Any], computed: Mapping[str, tuple[Any, ...]]) -> None:
        for key, values in computed.items():
            if (value := settings.get(key)) not in values:
                shown = "" if isinstance(value, dict) else f": {value!r:.40}"
                raise quantized_error(self.path, f"compressed-tensors with `{key}`{shown}")

    def owner(self, tensor: StoredTensor) -> str | None:
        if tensor.name.endswith("_g_idx"):
            raise quantized_error(self.path, f"compressed-tensors with `actorder`, in `{tensor.name}`")
        is_part = tensor.name.endswith((".weight_packed", ".weight_scale"))
        return tensor.name.rpartition("_")[0] if is_part else None

    def matrix(self, name: str, tensors: FolderTensors) -> QuantizedMatrix:
        rows, columns = tensors.take(f"{name}_shape", ["int64", "int32"], (2,)).read().tolist()
        codes = tensors.take_matrix(f"{name}_packed", ["int32"])
        if codes.spec.shape != (rows, blocks_in(columns, _IN_A_WORD)):
            problem = f"`{name}_shape` claims {(rows, columns)}, but `{codes.name}` has {codes.spec.shape}"
            raise tensors.damaged(problem)
        scales = tensors.take(f"{name}_scale", FLOATS)
        kinds = [(size or columns, has_zeros) for size, has_zeros in self._kinds]
        fitting = [kind for kind in kinds if scales.spec.shape == (rows, blocks_in(columns, kind[0]))]
        if not fitting:
            found = f"the shape {scales.spec.shape} for a matrix of {(rows, columns)}"
            raise tensors.disagrees(scales.name, found, f"groups of {kinds[0][0]}")
        are_stored, zeros = f"{name}_zero_point" in tensors.left, None
        block, has_zeros = next((kind for kind in fitting if kind[1] == are_stored), fitting[0])
        if has_zeros:
            shape = blocks_in(rows, _IN_A_WORD), scales.spec.shape[1]
            zeros = tensors.take(f"{name}_zero_point", ["int32"], shape)
        elif are_stored:
            raise tensors.disagrees(name, "zero points", "`symmetric`: true")
        format = _exact_format(math.gcd(columns, block), scales.spec.dtype, has_zeros)

        def load() -> PackedParts:
            factors = by_group(scales.read(), columns, block)
            offsets = by_group(_read_zeros(zeros, rows), columns, block) if zeros else np.uint8(8)
            if not format.table:
                with np.errstate(all="ignore"):
                    return codes.read(), factors, -(offsets * factors.astype(np.float32))
            if not zeros:
                return codes.read(), factors, None
            shifted = unpack_codes(np, codes.read().view(np.uint8), 4)
            shifted[:, :columns] += np.repeat(16 - offsets, format.group_size, axis=1)
            return pack_codes(shifted, format.bits), factors, None

        return QuantizedMatrix(name, (rows, columns), format, load)


def _exact_format(group: int, dtype: str, has_zeros: bool) -> PackedFormat:
    """Return a format that rounds nothing.

    With scales of 16 bits, `code * scale - zero * scale` is exact in fp32. With wider ones it is not, so a
    table holds the differences, of which stored zeros make twice as many.
    """
    if dtype != "float32":
        return PackedFormat(4, group, "float32" if has_zeros else dtype)
    bits = 5 if has_zeros else 4
    return PackedFormat(bits, group, dtype, tuple(float(x - 2 ** (bits - 1)) for x in range(2**bits)))


def _read_zeros(zeros: StoredTensor, rows: int) -> Array:
    return unpack_codes(np, np.ascontiguousarray(zeros.read().T).view(np.uint8), 4).T[:rows]

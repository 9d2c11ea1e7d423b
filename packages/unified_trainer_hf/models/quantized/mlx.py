"""MLX's folders. `X.weight` has the codes in our own order, beside `X.scales` and `X.biases`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unified_trainer.models.packed import BITS, PackedFormat
from unified_trainer_hf.models.files import StoredTensor, quantized_error
from unified_trainer_hf.models.quantized.matrix import FLOATS, FolderTensors, QuantizedMatrix, Scheme
from unified_trainer_hf.models.quantized.mxfp4 import MXFP4, powers_of_two

GROUP_SIZES = (32, 64, 128)


class Mlx(Scheme):
    name = "MLX"

    def __init__(self, settings: Mapping[str, Any], path: Path) -> None:
        super().__init__(settings, path)
        for own in (settings, *(value for value in settings.values() if isinstance(value, dict))):
            self._parameters(own)

    def _parameters(self, settings: Mapping[str, Any]) -> tuple[bool, int, int | None]:
        """Return whether the mode is affine, the bits and any group size, of the model or of one layer."""
        mode, bits, group = settings.get("mode") or "affine", settings.get("bits"), settings.get("group_size")
        if mode not in ("affine", "mxfp4"):
            raise quantized_error(self.path, f"MLX's `{mode!s:.40}`")
        is_affine, bits = mode == "affine", 4 if bits is None else bits
        if type(bits) is not int or bits not in (BITS if is_affine else (MXFP4.bits,)):
            raise self.unusable("bits", bits)
        if group is not None and group not in (GROUP_SIZES if is_affine else (MXFP4.group_size,)):
            raise self.unusable("group_size", group)
        return is_affine, bits, group

    def owner(self, tensor: StoredTensor) -> str | None:
        layer, _, leaf = tensor.name.rpartition(".")
        is_part = leaf in ("scales", "biases") or (leaf == "weight" and tensor.spec.dtype == "uint32")
        return f"{layer}.weight" if is_part else None

    def matrix(self, name: str, tensors: FolderTensors) -> QuantizedMatrix:
        layer = name.removesuffix(".weight")
        own = self.settings.get(layer)
        is_affine, bits, group = self._parameters(own if isinstance(own, dict) else self.settings)
        codes = tensors.take_matrix(name, ["uint32"])
        scales = tensors.take_matrix(f"{layer}.scales", FLOATS if is_affine else ["uint8"])
        (*rows, words), (*scale_rows, groups) = codes.spec.shape, scales.spec.shape
        if rows != scale_rows:
            raise tensors.damaged(f"`{scales.name}` has other rows than `{name}`")
        sizes = [group] if group else GROUP_SIZES if is_affine else [MXFP4.group_size]
        if not (size := next((size for size in sizes if groups * size * bits == 32 * words), 0)):
            found = f"{32 * words} bits and {groups} scales in a row"
            claimed = f"{bits} bits in groups of {group}" if group else f"{bits} bits"
            raise tensors.disagrees(name, found, claimed)
        shape = (*rows, groups * int(size))
        if not is_affine:
            return QuantizedMatrix(name, shape, MXFP4, lambda: (codes.read(), powers_of_two(scales), None))
        biases = tensors.take(f"{layer}.biases", [scales.spec.dtype], scales.spec.shape)
        format = PackedFormat(bits, int(size), scales.spec.dtype)
        return QuantizedMatrix(name, shape, format, lambda: (codes.read(), scales.read(), biases.read()))

"""gpt-oss's MXFP4. `X_blocks` has 16 bytes for each group of 32 weights, and `X_scales` its exponent."""

import numpy as np

from unified_trainer.engine.protocol import Array
from unified_trainer.models.packed import MXFP4_TABLE, PackedFormat
from unified_trainer.utils.dtypes import numpy_dtype
from unified_trainer_hf.models.files import StoredTensor
from unified_trainer_hf.models.quantized.matrix import FolderTensors, QuantizedMatrix, Scheme

MXFP4 = PackedFormat(4, 32, "bfloat16", MXFP4_TABLE)


def powers_of_two(exponents: StoredTensor) -> Array:
    """Return 2 ** (byte - 127) in bf16, which holds each exactly. The byte 255 means NaN."""
    return exponents.read().view(numpy_dtype("float8_e8m0fnu")).astype(np.float32).astype("bfloat16")


class Mxfp4(Scheme):
    name = "MXFP4"

    def owner(self, tensor: StoredTensor) -> str | None:
        return tensor.name.rpartition("_")[0] if tensor.name.endswith(("_blocks", "_scales")) else None

    def matrix(self, name: str, tensors: FolderTensors) -> QuantizedMatrix:
        scales = tensors.take_matrix(f"{name}_scales", ["uint8", "float8_e8m0fnu"])
        *rows, groups = scales.spec.shape
        blocks = tensors.take(f"{name}_blocks", ["uint8"], (*rows, groups, MXFP4.group_size // 2))
        shape = (*rows, groups * MXFP4.group_size)
        return QuantizedMatrix(name, shape, MXFP4, lambda: (blocks.read(), powers_of_two(scales), None))

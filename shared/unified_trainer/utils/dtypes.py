"""NumPy's dtypes by name. bf16 and fp8 come from `ml_dtypes`, which takes most of a second to import."""

import importlib
from typing import Any

import numpy as np

PRECISIONS = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def is_ml_dtype(name: str) -> bool:
    return name == "bfloat16" or name.startswith(("float8", "float6", "float4", "int4", "uint4"))


def numpy_dtype(name: str) -> np.dtype[Any]:
    """Return the dtype of this name. Afterwards, NumPy and safetensors know the name too."""
    if is_ml_dtype(name):
        importlib.import_module("ml_dtypes")
    return np.dtype(name)

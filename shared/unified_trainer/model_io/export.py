"""Defines `Export`, the job that an exporter is given."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from unified_trainer.model_io.saved_model import SavedModel, Tensors
from unified_trainer.utils.dtypes import PRECISIONS, numpy_dtype
from unified_trainer.utils.errors import InputError

ADAPTER_FORMATS = ("peft", "mlx")
OWN_BASE = "base"
"""The folder, in an adapter's, that holds its base if the consumer cannot read that as it was trained on."""
SHORT_DTYPES = {name: short for short, name in PRECISIONS.items()}
BLOCK_TYPES = {"q8_0": 8.5, "q4_0": 4.5}
"""The types of llama.cpp that we write ourselves, with their bits for each weight."""
K_QUANTS = {
    "q2_k": 3.2,
    "q3_k_s": 3.7,
    "q3_k_m": 4.0,
    "q3_k_l": 4.3,
    "q4_k_s": 4.7,
    "q4_k_m": 4.9,
    "q5_k_s": 5.6,
    "q5_k_m": 5.7,
    "q6_k": 6.6,
}
"""The mixtures of types that `llama-quantize` writes, with their typical bits for each weight."""


@dataclass(frozen=True)
class Export:
    """A model to write, with its destination and dtype."""

    saved: SavedModel
    out: Path
    """The final path. The exporter writes into a temporary folder first."""
    dtype: str
    """The dtype's name in NumPy. For GGUF, it may be a key of `BLOCK_TYPES` or `K_QUANTS` instead."""
    ema: bool
    adapter_only: bool = False
    """Write the adapter alone: no merged model in a file, and no copy of the base for PEFT or mlx-lm."""
    format: str = "hf"
    trust_code: bool = False

    @property
    def is_adapter(self) -> bool:
        return self.adapter_only or self.format in ADAPTER_FORMATS

    @property
    def is_quantized(self) -> bool:
        return self.dtype not in SHORT_DTYPES

    @property
    def type_name(self) -> str:
        """The type as `--dtype` names it."""
        return SHORT_DTYPES.get(self.dtype, self.dtype)

    def converted(self, tensors: Tensors) -> Tensors:
        """Yield the tensors in `dtype`, and refuse any that is not finite. Those to quantize are in fp32."""
        dtype = numpy_dtype("float32" if self.is_quantized else self.dtype)
        for name, tensor in tensors:
            with np.errstate(over="ignore", invalid="ignore"):
                converted = tensor.astype(dtype, copy=False)
                if not np.isfinite(converted).all():
                    raise self.not_finite(name, overflows=bool(np.isfinite(tensor).all()))
            yield name, converted

    def not_finite(self, name: str, *, overflows: bool) -> InputError:
        if overflows:
            wider = "fp32" if self.dtype == "bfloat16" else "bf16 or fp32"
            return InputError(f"`--dtype`: {name} has values too large for {self.type_name}. Use {wider}.")
        return InputError(
            f"{self.saved.path} has weights that are not finite, in {name}. Export a checkpoint from before "
            "its training diverged."
        )


Exporter = Callable[[Path, Export], None]
"""A function that fills an empty folder or writes a file, which then moves to `Export.out`."""
GgufExporter = Callable[[Path, Export], str]
"""A function that writes a GGUF file, and returns the text of its Modelfile for Ollama."""

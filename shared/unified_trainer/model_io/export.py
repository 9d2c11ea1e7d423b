"""Defines `Export`, the job that an exporter is given."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from unified_trainer.model_io.saved_model import SavedModel, Tensors
from unified_trainer.utils.dtypes import PRECISIONS, numpy_dtype
from unified_trainer.utils.errors import InputError

SHORT_DTYPES = {name: short for short, name in PRECISIONS.items()}


@dataclass(frozen=True)
class Export:
    """A model to write, with its destination and dtype."""

    saved: SavedModel
    out: Path
    """The final path. The exporter writes into a temporary folder first."""
    dtype: str
    """The dtype's name in NumPy."""
    ema: bool

    def converted(self, tensors: Tensors) -> Tensors:
        """Yield the tensors in `dtype`, and refuse any that is not finite."""
        for name, tensor in tensors:
            with np.errstate(over="ignore", invalid="ignore"):
                converted = tensor.astype(numpy_dtype(self.dtype), copy=False)
                if not np.isfinite(converted).all():
                    raise self.not_finite(name, overflows=bool(np.isfinite(tensor).all()))
            yield name, converted

    def not_finite(self, name: str, *, overflows: bool) -> InputError:
        if overflows:
            wider = "bf16 or fp32" if self.dtype == "float16" else "fp32"
            return InputError(
                f"`--dtype`: {name} has values too large for {SHORT_DTYPES[self.dtype]}. Use {wider}."
            )
        return InputError(
            f"{self.saved.path} has weights that are not finite, in {name}. Export a checkpoint from before "
            "its training diverged."
        )


Exporter = Callable[[Path, Export], None]
"""A function that fills an empty folder or writes a file, which then moves to `Export.out`."""

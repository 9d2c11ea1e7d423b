"""A user's data as rows that can be taken in any order."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unified_trainer.data.packing.windows import TokenRows
from unified_trainer.utils.dtypes import numpy_dtype
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.trees import describe, is_array, is_numpy, leaves, map_leaves, stack


@dataclass(frozen=True)
class Rows:
    count: int
    take: Callable[[NDArray[np.int64]], Any]
    """Gives a batch."""
    is_fixed: bool = True
    """False for a data set that runs code, which may augment at random."""
    identity: str | None = None
    """Of all their content, if that is the same on every backend."""

    @classmethod
    def of(cls, data: Any, what: str) -> "Rows | None":
        """None for what can only be iterated, and for a list, which is taken to hold batches."""
        if isinstance(data, TokenRows):
            return cls(len(data), lambda rows: data.batch(rows, len(rows)), identity=data.identity)
        if is_array(data) or isinstance(data, Mapping | tuple):
            arrays = _as_arrays(data)
            counts = {len(leaf) if leaf.ndim else None for leaf in leaves(arrays)}
            if len(counts) != 1 or None in counts:
                shapes = ", ".join(str(leaf.shape) for leaf in leaves(arrays))
                raise InputError(
                    f"{what} is {describe(data)}, with the shapes {shapes or 'none'}. Give arrays that all "
                    "have one row for each example."
                )
            return cls(counts.pop() or 0, lambda rows: map_leaves(lambda array: array[rows], arrays))
        if (
            hasattr(data, "__getitem__")
            and hasattr(data, "__len__")
            and not isinstance(data, list | str | bytes)
        ):
            return cls(len(data), lambda rows: stack([data[row] for row in rows.tolist()]), is_fixed=False)
        return None

    def pick(self, chosen: NDArray[np.int64]) -> "Rows":
        return Rows(len(chosen), lambda rows: self.take(chosen[rows]), self.is_fixed)

    def sha256(self, rows: NDArray[np.int64]) -> str:
        """Of the values alone, since each backend's data may have its own names, types and order of axes."""
        arrays = [leaf for leaf in leaves(self.take(rows)) if is_numpy(leaf)] if self.is_fixed else []
        # Only eight bits of each, so that it hardly matters whether a number was computed in 32 or 64.
        values = (np.sort(array.real.astype(np.float32).reshape(len(rows), -1)) for array in arrays)
        parts = sorted(array.astype(numpy_dtype("bfloat16")).astype("<f4").tobytes() for array in values)
        return hashlib.sha256(b"".join(parts)).hexdigest()


def _as_arrays(data: Any) -> Any:
    """A list in a table is a column."""
    if isinstance(data, Mapping):
        return {key: _as_arrays(value) for key, value in data.items()}
    return tuple(map(_as_arrays, data)) if isinstance(data, tuple) else np.asarray(data)

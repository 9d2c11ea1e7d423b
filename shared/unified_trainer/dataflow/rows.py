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
    """A function from row numbers to a batch."""
    is_fixed: bool = True
    """False for a data set that runs code, which may augment at random."""
    identity: str | None = None
    """A hash of all the content, if that is the same on every backend."""

    @classmethod
    def from_data(cls, data: Any, what: str) -> "Rows | None":
        """Return the data as rows, or None if it can only be iterated or is a list, which holds batches."""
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
        is_indexable = hasattr(data, "__getitem__") and hasattr(data, "__len__")
        if is_indexable and not isinstance(data, list | str | bytes):
            return cls(len(data), lambda rows: stack([data[row] for row in rows.tolist()]), is_fixed=False)
        return None

    def subset(self, chosen: NDArray[np.int64]) -> "Rows":
        return Rows(len(chosen), lambda rows: self.take(chosen[rows]), self.is_fixed)

    def sha256(self, rows: NDArray[np.int64]) -> str:
        """Hash the rows' values alone, since each backend's data may have other names, dtypes and axes."""
        arrays = [leaf for leaf in leaves(self.take(rows)) if is_numpy(leaf)] if self.is_fixed else []
        # Only eight bits of each, so that it hardly matters whether a number was computed in 32 or 64.
        values = (np.sort(array.real.astype(np.float32).reshape(len(rows), -1)) for array in arrays)
        rounded = sorted(array.astype(numpy_dtype("bfloat16")).astype("<f4").tobytes() for array in values)
        return hashlib.sha256(b"".join(rounded)).hexdigest()


def _as_arrays(data: Any) -> Any:
    """Turn each leaf into an array. A list is one column, not a nest of them."""
    if isinstance(data, Mapping):
        return {key: _as_arrays(value) for key, value in data.items()}
    return tuple(map(_as_arrays, data)) if isinstance(data, tuple) else np.asarray(data)

"""A document cut into rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unified_trainer.engine.protocol import NO_TARGET, Batch


@dataclass(frozen=True)
class Windows:
    """Consecutive windows, the short last one included: each token but the first is a target once."""

    tokens: NDArray[Any]
    seq_len: int
    identity: str
    """Equal for two `Windows` only if their rows are."""
    check: Callable[[], None] = lambda: None
    """Raises if the tokens have changed."""
    lengths: NDArray[np.int64] | None = None
    """The bytes that each id stands for, unless each is one."""

    def __len__(self) -> int:
        return -(-(len(self.tokens) - 1) // self.seq_len)

    def target_bytes(self) -> int:
        return len(self.tokens) - 1 if self.lengths is None else int(self.lengths[self.tokens[1:]].sum())

    def batch(self, rows: NDArray[np.int64], size: int) -> Batch:
        """The given rows, filled up to `size` with rows that have no targets."""
        self.check()
        input_ids = np.zeros((size, self.seq_len), np.int32)
        labels = np.full((size, self.seq_len), NO_TARGET, np.int32)
        for index, start in enumerate((rows * self.seq_len).tolist()):
            window = self.tokens[start : start + self.seq_len + 1]
            input_ids[index, : len(window) - 1] = window[:-1]
            labels[index, : len(window) - 1] = window[1:]
        return {"input_ids": input_ids, "labels": labels}

    def in_order(self, batch_size: int) -> Iterator[Batch]:
        batch_size = min(batch_size, len(self))
        for start in range(0, len(self), batch_size):
            yield self.batch(np.arange(start, min(start + batch_size, len(self))), batch_size)

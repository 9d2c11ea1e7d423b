"""A decoder for an engine that has none of its own. It takes one row at a time, and reads out on the host."""

import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unified_trainer.engine.decoder import ArrayOps, Readout

_OPS = ArrayOps(np, lambda x, k: -np.sort(-x)[..., :k], lambda x, at: np.take_along_axis(x, at, -1))


class HostDecoder:
    def __init__(self, engine: Any, rows: int) -> None:
        self._engine, self._caches = engine, [None] * rows

    def reserve(self, length: int) -> None: ...

    def save(self, row: int, length: int) -> Any:
        return copy.deepcopy(self._caches[row])

    def load(self, row: int, state: Any) -> None:
        self._caches[row] = copy.deepcopy(state)

    def prefill(self, row: int, start: int, tokens: NDArray[Any]) -> None:
        self._advance(row, tokens)

    def step(
        self, starts: NDArray[Any], tokens: NDArray[Any], readout: Readout, *arrays: NDArray[Any]
    ) -> NDArray[Any]:
        return readout(_OPS, np.concatenate([self._advance(*row) for row in enumerate(tokens)]), *arrays)

    def _advance(self, row: int, tokens: NDArray[Any]) -> NDArray[Any]:
        logits, self._caches[row] = self._engine.cached_logits(tokens[None], self._caches[row])
        return logits

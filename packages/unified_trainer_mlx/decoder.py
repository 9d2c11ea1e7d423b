"""Implements `Decoder` for MLX. Every call ends with all of its graph computed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from unified_trainer.engine.decoder import ArrayOps, Readout, cache_capacity
from unified_trainer.models.forward import ModelCache, PerLayer
from unified_trainer_mlx.compiling import start_computing
from unified_trainer_mlx.layers.kv_cache import PLACEMENT, KVCache, Placement
from unified_trainer_mlx.layers.model import LanguageModel
from unified_trainer_mlx.memory import CacheLimiter
from unified_trainer_mlx.sums import total

_BLOCKS_AT_A_TIME = 4
"""The device starts on so many blocks while the graph of the next is built."""


def _largest(x: mx.array, count: int) -> mx.array:
    if count == 1:
        return x.max(-1, keepdims=True)
    return mx.sort(x if count == x.shape[-1] else mx.topk(x, count))[..., ::-1]


_OPS = ArrayOps(mx, _largest, lambda x, indices: mx.take_along_axis(x, indices, -1), total)


class _RecurrentRows:
    """One recurrent layer's state for all rows. An array is allocated when a call first gives its shape."""

    def __init__(self, empty: Any, rows: int) -> None:
        self._empty, self._rows = empty, rows
        self._named: dict[str, mx.array] = {}

    @property
    def arrays(self) -> list[mx.array]:
        return list(self._named.values())

    def cache_of(self, rows: slice) -> Any:
        return replace(self._empty, **{name: array[rows] for name, array in self._named.items()})

    def keep(self, rows: slice, state: Any) -> None:
        for name, new in vars(state).items():
            if new is not None:
                if name not in self._named:
                    self._named[name] = mx.zeros((self._rows, *new.shape[1:]), new.dtype)
                self._named[name][rows] = new

    def save(self, row: int, length: int) -> list[mx.array]:
        return [mx.contiguous(array[row]) for array in self.arrays]

    def load(self, row: int, saved: list[mx.array] | None) -> None:
        for index, array in enumerate(self.arrays):
            array[row] = saved[index] if saved else 0


class MlxDecoder:
    """Decodes with a model that is its own; see `snapshot`."""

    def __init__(self, model: LanguageModel, rows: int) -> None:
        self._model, self._rows, self._capacity = model, rows, 0
        self._blocks = [
            PerLayer(*(x if x is None or isinstance(x, KVCache) else _RecurrentRows(x, rows) for x in block))
            for block in model.new_cache().blocks
        ]
        self._caches = [cache for block in self._blocks for cache in block if cache is not None]
        self._limiter = CacheLimiter()

    def reserve(self, length: int) -> None:
        if length <= self._capacity:
            return
        self._capacity = cache_capacity(length)
        for cache in self._caches:
            if isinstance(cache, KVCache):
                cache.grow(self._rows, self._capacity)
                mx.eval(cache.arrays)
                mx.clear_cache()  # No later array has the size of the old ones.

    def save(self, row: int, length: int) -> Any:
        saved = [cache.save(row, length) for cache in self._caches]
        self._finish(saved)
        return saved

    def load(self, row: int, state: Any) -> None:
        for index, cache in enumerate(self._caches):
            cache.load(row, state[index] if state else None)
        self._finish()

    def prefill(self, row: int, start: int, tokens: NDArray[Any]) -> None:
        self._advance(Placement(slice(row, row + 1), np.array([start])), tokens[None])
        self._finish()

    def step(
        self, starts: NDArray[Any], tokens: NDArray[Any], readout: Readout, *arrays: NDArray[Any]
    ) -> NDArray[Any]:
        hidden = self._advance(Placement(slice(0, len(tokens)), starts), tokens)
        result = readout(_OPS, self._model.to_logits(hidden).astype(mx.float32), *map(mx.array, arrays))
        self._finish(result)
        return np.array(result)

    def _advance(self, placement: Placement, tokens: NDArray[Any]) -> mx.array:
        """Return the last block's output. What only that needs is left lazy, so a prefill skips it."""
        rows, positions = placement.rows, placement.starts[:, None] + np.arange(tokens.shape[1])
        batch: Any = {"input_ids": mx.array(tokens), "position_ids": mx.array(positions, mx.int32)}
        blocks = [PerLayer(*_caches_of_rows(block, rows)) for block in self._blocks]
        outputs = self._model.hidden_states(batch | {PLACEMENT: placement}, ModelCache(blocks))
        for done, output in enumerate(outputs):
            if done % _BLOCKS_AT_A_TIME == 1 and done < len(blocks):
                start_computing(output.hidden)
        for block, advanced in zip(self._blocks, blocks, strict=True):
            for cache, state in zip(block, advanced, strict=True):
                if isinstance(cache, _RecurrentRows):
                    cache.keep(rows, state)
        return output.hidden

    def _finish(self, *results: Any) -> None:
        """Wait for the device. A cache that it still read would be copied by the next call that writes it."""
        pending = results, [cache.arrays for cache in self._caches]
        start_computing(pending)
        mx.eval(pending)
        self._limiter.check()


def _caches_of_rows(block: PerLayer, rows: slice) -> Iterator[Any]:
    return (cache.cache_of(rows) if isinstance(cache, _RecurrentRows) else cache for cache in block)

"""The `Decoder` of the built-in models."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unified_trainer.engine.decoder import Readout, cache_capacity
from unified_trainer.engine.protocol import Array
from unified_trainer.models import specs
from unified_trainer.models.forward import ModelCache, PerLayer
from unified_trainer_torch.decoding.layers import DecodingLayers
from unified_trainer_torch.decoding.readout import read_out
from unified_trainer_torch.device import to_device
from unified_trainer_torch.layers.kv_cache import PLACEMENT, KVCache, Placement
from unified_trainer_torch.layers.model import LanguageModel

Infer = Callable[[Callable[[], Any]], Any]
"""An engine's `infer`."""


class _RecurrentRows:
    """A recurrent layer's state for all rows. In the layer's own cache, None stands for zeros."""

    def __init__(self, empty: Any, rows: int) -> None:
        self._empty, self._rows = empty, rows
        self._tensors: dict[str, Tensor] = {}

    def cache_of(self, rows: slice) -> Any:
        return replace(self._empty, **{name: tensor[rows] for name, tensor in self._tensors.items()})

    def keep(self, rows: slice, cache: Any) -> None:
        for name, tensor in vars(cache).items():
            if tensor is not None:
                if name not in self._tensors:
                    self._tensors[name] = tensor.new_zeros(self._rows, *tensor.shape[1:])
                self._tensors[name][rows] = tensor

    def save(self, row: int, length: int) -> dict[str, Tensor]:
        return {name: tensor[row].clone() for name, tensor in self._tensors.items()}

    def load(self, row: int, state: dict[str, Tensor] | None) -> None:
        for name, tensor in self._tensors.items():
            tensor[row] = (state or {}).get(name, 0)


class TorchDecoder:
    """Decodes with the model that trains. It holds a cache of all rows for each layer that needs one."""

    def __init__(
        self, model: LanguageModel, infer: Infer, rows: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._model, self._infer, self._rows = model, infer, rows
        self._device, self._dtype, self._capacity = device, dtype, 0
        self._layers = DecodingLayers(model, device)
        self._blocks = _caches_by_block(model, rows)
        self._caches = list(dict.fromkeys(cache for block in self._blocks for cache in block if cache))

    def reserve(self, length: int) -> None:
        if length > self._capacity:
            self._capacity = cache_capacity(length)
            for cache in self._caches:
                if isinstance(cache, KVCache):
                    cache.grow(self._rows, self._capacity, self._device, self._dtype)

    def save(self, row: int, length: int) -> list[Any]:
        return [cache.save(row, length) for cache in self._caches]

    def load(self, row: int, state: list[Any] | None) -> None:
        for index, cache in enumerate(self._caches):
            cache.load(row, state[index] if state else None)

    def prefill(self, row: int, start: int, tokens: Array) -> None:
        self._advance(Placement(slice(row, row + 1), [start]), tokens[None], lambda hidden: None)

    def step(self, starts: Array, tokens: Array, readout: Readout, *arrays: Array) -> Array:
        placement = Placement(slice(0, len(starts)), starts.tolist())
        logits = self._advance(placement, tokens, lambda x: self._model.to_logits(x, self._layers.project))
        return read_out(readout, logits, *arrays)

    def _advance(self, placement: Placement, tokens: Array, finish: Callable[[Tensor], Any]) -> Any:
        """Run the blocks over more tokens of some rows, and return what `finish` makes of their output."""
        (rows, starts), count = placement, tokens.shape[1]
        # A kernel writes into the caches through bare pointers.
        assert 0 <= rows.start < rows.stop <= self._rows
        assert min(starts) >= 0 and max(starts) + count <= self._capacity
        inputs = np.stack([tokens, np.add.outer(starts, np.arange(count))], dtype=np.int32)
        input_ids, position_ids = to_device(inputs, self._device)
        batch: Any = {"input_ids": input_ids, "position_ids": position_ids, PLACEMENT: placement}
        states = {one: one.cache_of(rows) for one in self._caches if isinstance(one, _RecurrentRows)}
        cache = ModelCache([PerLayer(*(states.get(one, one) for one in block)) for block in self._blocks])
        with self._layers.applied():
            result = self._infer(lambda: finish(self._model.last_output(batch, cache).hidden))
        for recurrent, state in states.items():
            recurrent.keep(rows, state)
        return result


def _caches_by_block(model: LanguageModel, rows: int) -> list[PerLayer]:
    """Return the caches of each block. Layers that share their keys and values also share a cache."""
    shared: dict[str, KVCache] = {}

    def for_rows(spec: specs.Layer, cache: Any) -> Any:
        if isinstance(spec, specs.Attention):
            if spec.stores_kv:
                shared[spec.stores_kv] = cache
            return shared[spec.reuses_kv] if spec.reuses_kv else cache
        return cache and _RecurrentRows(cache, rows)

    blocks = zip(model.spec.blocks, model.new_cache().blocks, strict=True)
    return [PerLayer(for_rows(spec.mixer, own.mixer), for_rows(spec.ffn, own.ffn)) for spec, own in blocks]

"""The `Decoder` for a model of Transformers. Each row has a cache of the library's own, of whatever kind."""

import copy
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unified_trainer.engine.decoder import Readout
from unified_trainer.engine.protocol import Array
from unified_trainer_torch.decoding.layers import DecodingLayers
from unified_trainer_torch.decoding.readout import read_out
from unified_trainer_torch.tensors import as_input

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
"""The names under which a model may give and take its cache, which differ by version and kind."""

Forward = Callable[..., Any]
"""Runs the model on keyword arguments. It first takes the number of last tokens whose logits are wanted."""


class _Row(NamedTuple):
    tokens: Array = np.zeros(0, np.int32)
    past: Mapping[str, Any] = {}
    """The cache under its name. Without one, the model gets all the tokens again."""


class TransformersDecoder:
    def __init__(self, forward: Forward, layers: DecodingLayers, rows: int, device: torch.device) -> None:
        self._forward, self._layers, self._device = forward, layers, device
        self._rows = [_Row()] * rows

    def reserve(self, length: int) -> None:
        """Do nothing, since the library's caches grow by themselves."""

    def save(self, row: int, length: int) -> _Row:
        return copy.deepcopy(self._rows[row])

    def load(self, row: int, state: _Row | None) -> None:
        self._rows[row] = copy.deepcopy(state or _Row())

    def prefill(self, row: int, start: int, tokens: Array) -> None:
        with self._layers.applied():
            self._advance(row, tokens, 1)

    def step(self, starts: Array, tokens: Array, readout: Readout, *arrays: Array) -> Array:
        with self._layers.applied():
            logits = torch.cat([self._advance(row, own, len(own)) for row, own in enumerate(tokens)])
        return read_out(readout, logits, *arrays)

    def _advance(self, row: int, new: Array, count: int) -> Tensor:
        """Advance a row, and return the logits of its last `count` tokens."""
        tokens, past = np.concatenate([self._rows[row].tokens, new]), self._rows[row].past
        if past and len(new) > 1 and not self._cache_takes_several:
            past = {}
        ids = as_input((new if past else tokens)[None], self._device)
        output = self._forward(count, input_ids=ids, use_cache=True, **past)
        self._rows[row] = _Row(tokens, _cache_of(output))
        return output.logits[:, -count:]

    @cached_property
    def _cache_takes_several(self) -> bool:
        """The ability to advance the cache by several tokens at once, which state-space models may lack."""
        ids = torch.arange(1, 7, device=self._device)[None]
        full = self._forward(3, input_ids=ids, use_cache=False).logits
        past = _cache_of(self._forward(1, input_ids=ids[:, :3], use_cache=True))
        try:
            rest = self._forward(3, input_ids=ids[:, 3:], use_cache=True, **past).logits
        except (RuntimeError, ValueError):
            return False
        return rest.shape == full.shape and bool((rest - full).abs().max() <= 1e-4 * full.abs().max())


def _cache_of(output: Mapping[str, Any]) -> dict[str, Any]:
    return next(({name: output[name]} for name in _CACHE_NAMES if output.get(name) is not None), {})

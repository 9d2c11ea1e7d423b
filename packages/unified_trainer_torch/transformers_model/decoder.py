"""The `Decoder` for a model of Transformers. Each row has a cache of the library's own, of whatever kind.

Rows take their steps together if the caches are plain attention's, and else one after another.
"""

import copy
import inspect
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unified_trainer.engine.decoder import Readout
from unified_trainer.engine.protocol import Array
from unified_trainer_torch.decoding.decoder import Infer
from unified_trainer_torch.decoding.layers import DecodingLayers
from unified_trainer_torch.decoding.readout import read_out
from unified_trainer_torch.tensors import as_input
from unified_trainer_torch.transformers_model.caches import Past, is_plain, joined, past_of, row_of

_ROUNDING = 1e-4
"""The share of the largest logit by which two ways to compute it may differ in fp32."""


class _Row(NamedTuple):
    tokens: Array = np.zeros(0, np.int32)
    past: Past = {}  # noqa: RUF012
    """The row's cache. Without one, the model gets all the tokens again."""


class TransformersDecoder:
    """Decodes through the model's own `forward`. What a cache can do is found out by small trials."""

    def __init__(
        self, model: Any, head: Any, infer: Infer, rows: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._model, self._head, self._infer, self._device = model, head, infer, device
        self._tolerance = max(_ROUNDING, 4 * torch.finfo(dtype).eps)
        has_aux_loss = getattr(model.config.get_text_config(), "output_router_logits", False)
        self._options = {"output_router_logits": False} if has_aux_loss else {}
        self._layers = DecodingLayers(model, device)
        self._rows = [_Row()] * rows
        self._joined: Past = {}
        """The cache of the first `_joined_rows` rows, while they have none of their own."""
        self._joined_rows = 0

    def reserve(self, length: int) -> None:
        """Do nothing, since the library's caches grow by themselves."""

    def save(self, row: int, length: int) -> _Row:
        self._split()
        return copy.deepcopy(self._rows[row])

    def load(self, row: int, state: _Row | None) -> None:
        self._split()
        self._rows[row] = copy.deepcopy(state or _Row())

    def prefill(self, row: int, start: int, tokens: Array) -> None:
        self._split()
        with self._layers.applied():
            self._advance(row, tokens, 1)

    def step(self, starts: Array, tokens: Array, readout: Readout, *arrays: Array) -> Array:
        rows, count = tokens.shape
        with self._layers.applied():
            if rows != self._joined_rows or (count > 1 and not self._cache_takes_several):
                self._split()
                self._join(rows, count)
            if self._joined:
                logits = self._advance_joined(tokens)
            else:
                logits = torch.cat([self._advance(row, own, count) for row, own in enumerate(tokens)])
        return read_out(readout, logits, *arrays)

    def _forward(self, count: int, ids: Array, **inputs: Any) -> tuple[Tensor, Past]:
        """Return the logits of the last `count` tokens, and the cache."""
        inputs |= self._options
        call = partial(self._model, input_ids=as_input(ids, self._device), use_cache=True, **inputs)
        with self._head.register_forward_pre_hook(lambda _, arguments: arguments[0][..., -count:, :]):
            output = self._infer(call)
        return output.logits[:, -count:], past_of(output)

    def _forward_padded(self, starts: list[int], ids: Array, past: Past) -> tuple[Tensor, Past]:
        """Return the logits and the cache, given a joined cache whose rows have seen `starts` tokens."""
        count, seen = ids.shape[1], np.array(starts)[:, None]
        positions = np.arange(-max(starts), count) + seen
        inputs = {"attention_mask": (positions >= 0).astype(np.int64), "position_ids": positions[:, -count:]}
        return self._forward(count, ids, **past, **{k: as_input(x, self._device) for k, x in inputs.items()})

    def _advance(self, row: int, new: Array, count: int) -> Tensor:
        tokens, past = np.concatenate([self._rows[row].tokens, new]), self._rows[row].past
        if past and len(new) > 1 and not self._cache_takes_several:
            past = {}
        logits, past = self._forward(count, (new if past else tokens)[None], **past)
        self._rows[row] = _Row(tokens, past)
        return logits

    def _advance_joined(self, new: Array) -> Tensor:
        seen = [row.tokens for row in self._rows[: len(new)]]
        logits, self._joined = self._forward_padded(list(map(len, seen)), new, self._joined)
        self._rows[: len(new)] = [_Row(np.concatenate(parts)) for parts in zip(seen, new, strict=True)]
        return logits

    def _join(self, count: int, tokens: int) -> None:
        """Join the caches of the first rows, if those can then take so many tokens together."""
        rows = self._rows[:count]
        is_worth = count > 1 and all(is_plain(row.past) for row in rows)
        if is_worth and self._takes_padding and (tokens == 1 or self._cache_takes_several):
            self._joined = joined([row.past for row in rows], max(len(row.tokens) for row in rows))
            self._rows[:count], self._joined_rows = [_Row(row.tokens) for row in rows], count

    def _split(self) -> None:
        for index, (tokens, _) in enumerate(self._rows[: self._joined_rows]):
            self._rows[index] = _Row(tokens, row_of(self._joined, index, len(tokens)))
        self._joined, self._joined_rows = {}, 0

    @cached_property
    def _cache_takes_several(self) -> bool:
        """The ability to advance the cache by several tokens at once, which state-space models may lack."""
        ids = np.arange(1, 7)[None]
        (whole, _), (_, past) = self._forward(3, ids), self._forward(1, ids[:, :3])
        tolerance = self._tolerance if is_plain(past) else _ROUNDING
        return _gives(lambda: self._forward(3, ids[:, 3:], **past)[0], whole, tolerance)

    @cached_property
    def _takes_padding(self) -> bool:
        """The ability to give a row that is padded on the left the logits that it has alone."""
        config = self._model.config.get_text_config()
        rope = str(getattr(config, "rope_parameters", None))
        # These follow the longest row, but only from a length that no trial reaches.
        if "dynamic" in rope or "longrope" in rope or getattr(config, "attention_chunk_size", None):
            return False
        if "position_ids" not in inspect.signature(self._model.forward).parameters:
            return False
        rows = [np.arange(1, 7)[None], np.arange(7, 10)[None]]
        alone = torch.cat([self._forward(1, ids)[0] for ids in rows])
        past = joined([self._forward(1, ids[:, :-1])[1] for ids in rows], 5)
        last = np.concatenate([ids[:, -1:] for ids in rows])
        return _gives(lambda: self._forward_padded([5, 2], last, past)[0], alone, self._tolerance)


def _gives(trial: Callable[[], Tensor], expected: Tensor, tolerance: float) -> bool:
    try:
        found = trial()
    except (RuntimeError, ValueError):
        return False
    return found.shape == expected.shape and bool(
        (found - expected).abs().max() <= tolerance * expected.abs().max()
    )

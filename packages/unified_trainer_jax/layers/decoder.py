"""What decoder-only transformers share: the order of their stages, masks, attention and its cache."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from unified_trainer.models import GPT2Config, LlamaConfig
from unified_trainer_jax.layers.base import LanguageModel


@jax.tree_util.register_dataclass
@dataclass
class LayerCache:
    """Keys and values as [rows, capacity, heads, head size]. One program then serves every token."""

    capacity: int = field(default=256, metadata={"static": True})
    length: Any = 0
    keys: Any = None
    values: Any = None

    def with_room_for(self, length: int) -> "LayerCache":
        """It doubles, since a model's whole context may take gigabytes."""
        if length <= self.capacity:
            return self
        more = ((0, 0), (0, self.capacity), (0, 0), (0, 0))
        keys, values = jax.tree.map(lambda x: jnp.pad(x, more), (self.keys, self.values))
        return LayerCache(2 * self.capacity, self.length, keys, values).with_room_for(length)

    def extend(self, keys: Array, values: Array) -> tuple[Array, Array]:
        if self.keys is None:
            self.keys = self.values = jnp.zeros((keys.shape[0], self.capacity, *keys.shape[2:]), keys.dtype)
        self.keys = jax.lax.dynamic_update_slice_in_dim(self.keys, keys, self.length, axis=1)
        self.values = jax.lax.dynamic_update_slice_in_dim(self.values, values, self.length, axis=1)
        self.length = self.length + jnp.int32(keys.shape[1])
        return self.keys, self.values


def attend(q: Array, k: Array, v: Array, mask: Array | None, cache: LayerCache | None) -> Array:
    """From [rows, tokens, heads, head size] to [rows, tokens, width]. No mask means the causal one."""
    if cache is not None:
        k, v = cache.extend(k, v)
    if q.dtype == jnp.float16 and jax.default_backend() == "cpu":  # XLA lacks this product of fp16 there.
        q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    kernel = _attention_kernel(q) if mask is None else "xla"
    mixed = jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=mask is None, implementation=kernel)
    return mixed.reshape(*q.shape[:2], -1)


def _attention_kernel(q: Array) -> Literal["cudnn", "xla"]:
    """cuDNN's flash attention needs half precision, Ampere or later, and heads of up to 128 in steps of 8."""
    device = jax.devices()[0]
    if "cuda" not in device.client.platform_version.lower() or q.dtype == jnp.float32:
        return "xla"
    fits = q.shape[-1] % 8 == 0 and q.shape[-1] <= 128 and q.shape[1] % 2 == 0
    return "cudnn" if fits and float(device.compute_capability) >= 8 else "xla"


class Decoder(LanguageModel):
    """A block is called as `block(x, place, mask, cache, rngs)`, where `place` is what `embed` gave."""

    config: LlamaConfig | GPT2Config

    @property
    def blocks(self) -> Iterable[Any]:
        raise NotImplementedError

    def embed(self, input_ids: Array, positions: Array, rngs: nnx.Rngs | None) -> tuple[Array, Any]:
        """The first hidden state, and what the blocks need to know of the positions."""
        raise NotImplementedError

    def states(
        self,
        batch: Mapping[str, Any],
        cache: Sequence[LayerCache] | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> Iterator[Array]:
        input_ids, segments = batch["input_ids"], batch.get("segment_ids")
        places = np.arange(input_ids.shape[1], dtype=np.int32) + (cache[0].length if cache else 0)
        seen, mask = cache[0].capacity if cache else len(places), None
        window = min(self.config.sliding_window or seen, seen)
        if cache or segments is not None or window < seen:
            behind = places[:, None] - jnp.arange(seen)
            mask = (behind >= 0) & (behind < window)
        if mask is not None and segments is not None:
            mask = mask & (segments[:, None, :, None] == segments[:, None, None, :])
        x, place = self.embed(input_ids, batch.get("position_ids", places[None]), rngs)
        yield x
        for index, block in enumerate(self.blocks):
            x = self.run_block(block, (x, place, mask), cache[index] if cache else None, rngs)
            yield x

    def new_cache(self) -> list[LayerCache]:
        return [LayerCache() for _ in self.blocks]

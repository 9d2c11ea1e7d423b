"""Splash attention, the fused kernel of TPUs."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from unified_trainer_jax.layers.mask import Mask, pad_tokens

_LANES = 128
"""The width of a TPU's vectors. Blocks and heads are padded to a multiple of it."""
_BLOCK = 512


def applies(shape: tuple[int, ...], dtype: DTypeLike) -> bool:
    """Return whether the kernel takes queries of [rows, tokens, heads, head size]."""
    return dtype == jnp.bfloat16 and shape[-1] <= 2 * _LANES


def attend(q: Array, k: Array, v: Array, mask: Mask, *, interpret: bool = False) -> Array:
    """Attend, from and to [rows, tokens, heads, head size]. `interpret` runs the kernel without a TPU."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # Pallas is slow to import.

    _, length, heads, head_size = q.shape
    block = min(_BLOCK, length + -length % _LANES)

    def by_head(x: Array) -> Array:
        return jnp.pad(pad_tokens(x, block), [(0, 0)] * 3 + [(0, -head_size % _LANES)]).swapaxes(1, 2)

    q = (q.astype(jnp.float32) * head_size**-0.5).astype(q.dtype)  # The kernel does not scale.
    q, k, v = by_head(q), by_head(k), by_head(v)
    shape = q.shape[2], k.shape[2]
    pattern = splash.LocalMask(shape, (mask.window - 1, 0), 0) if mask.window else splash.CausalMask(shape)
    sizes = splash.BlockSizes(
        block_q=block,
        block_kv=block,
        block_q_dkv=block,
        block_kv_dkv=block,
        block_q_dq=block,
        block_kv_dq=block,
    )
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([pattern] * heads), block_sizes=sizes, interpret=interpret
    )
    documents = None
    if mask.starts is not None:
        ids = pad_tokens(mask.starts, block)
        documents = splash.SegmentIds(ids, ids)
    mixed = jax.vmap(lambda *row: kernel(*row))(q, k, v, documents)
    return mixed.swapaxes(1, 2)[:, :length, :, :head_size]

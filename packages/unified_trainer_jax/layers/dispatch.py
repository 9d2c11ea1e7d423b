"""`attend`, which computes attention without a cache. Every machine-specific path lies behind it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from unified_trainer.kernels import decoder
from unified_trainer.models import specs
from unified_trainer.models.forward import BatchContext
from unified_trainer.utils.platform import core_count
from unified_trainer_jax import device
from unified_trainer_jax.kernels.decoder import kernels_for
from unified_trainer_jax.layers import cudnn, splash
from unified_trainer_jax.layers.blockwise import attend_in_blocks
from unified_trainer_jax.layers.mask import Mask, build_mask
from unified_trainer_jax.layers.rotation import Rotation, rotate

Path = Literal["cuDNN", "splash", "C++", "blocks", "dense"]
DENSE_TOKENS = 128
"""Up to this many queries, which would be one block, the scores are computed at once and kept."""


def _choose_path(shape: tuple[int, ...], dtype: DTypeLike, mask: Mask, *, has_sinks: bool) -> Path:
    """Choose how the default device attends for queries of [rows, tokens, heads, head size].

    The kernels of accelerators take only plain attention, without sinks or a shared prefix.
    """
    kind, is_plain = device.device_info().kind, not has_sinks and mask.prefix_lengths is None
    if kind == "cuda" and is_plain and cudnn.applies(shape, dtype, is_packed=mask.starts is not None):
        return "cuDNN"
    if kind == "tpu" and is_plain and splash.applies(shape, dtype):
        return "splash"
    if decoder.can_attend(shape, core_count()) and kernels_for(shape, dtype):
        return "C++"
    return "dense" if shape[1] <= DENSE_TOKENS else "blocks"


def name_path(spec: specs.Attention, dtype: DTypeLike, batch: Mapping[str, Any]) -> Path:
    """Return the path that `attend` takes for a layer, on a batch of NumPy arrays."""
    mask = build_mask(BatchContext(batch, None), spec.window)
    shape = *batch["input_ids"].shape, spec.heads, spec.head_size
    path = _choose_path(shape, dtype, mask, has_sinks=spec.sinks)
    return "blocks" if path == "cuDNN" and mask.starts is not None and not cudnn.has_room(mask) else path


def attend(
    q: Array, k: Array, v: Array, mask: Mask, sinks: Array | None = None, rotation: Rotation | None = None
) -> Array:
    """Rotate q and k, and attend: from [rows, tokens, heads, head size] to [rows, tokens, width]."""
    path = _choose_path(q.shape, q.dtype, mask, has_sinks=sinks is not None)
    if path != "C++" or (
        rotation and 2 * rotation[0].shape[-1] < q.shape[-1]
    ):  # That kernel rotates whole heads.
        q, k, rotation = rotate(q, rotation), rotate(k, rotation), None
    on_cpu = device.device_info().kind == "cpu"
    paths: dict[Path, Callable[[Array, Array, Array, Mask], Array]] = {
        "cuDNN": cudnn.attend,
        "splash": splash.attend,
        "C++": partial(_attend_by_kernel, sinks=sinks, rotation=rotation),
        "blocks": partial(attend_in_blocks, sinks=sinks, on_cpu=on_cpu),
        "dense": partial(_attend_densely, sinks=sinks, on_cpu=on_cpu),
    }
    if path == "cuDNN" and mask.starts is not None:
        # One program serves any number of documents, as all processes must run the same. Where they are many,
        # blocks skip most of the row. Without the checkpoint, what both branches need would be kept.
        either = partial(jax.lax.cond, cudnn.has_room(mask), paths["cuDNN"], paths["blocks"])
        mixed = jax.checkpoint(either)(q, k, v, mask)
    else:
        mixed = paths[path](q, k, v, mask)
    return mixed.reshape(*q.shape[:2], -1)


def _attend_by_kernel(
    q: Array, k: Array, v: Array, mask: Mask, *, sinks: Array | None, rotation: Rotation | None
) -> Array:
    kernels, (rows, tokens) = kernels_for(q.shape, q.dtype), q.shape[:2]
    assert kernels
    reach = jnp.broadcast_to(mask.indices + 1 - mask.span().first, (rows, tokens))
    cos, sin, sinks = kernels.as_type(jnp.float32, *rotation or (None, None), sinks)
    operator = decoder.Attention(core_count(), mask.window or tokens)
    return kernels.apply(
        operator, *kernels.as_type(q.dtype, q, k, v), cos, sin, reach, mask.prefix_lengths, sinks
    )[0]


def _attend_densely(q: Array, k: Array, v: Array, mask: Mask, *, sinks: Array | None, on_cpu: bool) -> Array:
    if q.dtype == jnp.float16 and on_cpu:  # XLA lacks this product of fp16 there.
        q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    if sinks is None and mask.starts is None and mask.window is None:
        return jax.nn.dot_product_attention(q, k, v, is_causal=True)
    is_seen = mask.span().has(jnp.arange(k.shape[1]))[:, None]
    if sinks is None:
        return jax.nn.dot_product_attention(q, k, v, mask=is_seen)
    # A sink is one more key, of zeros and without a value, whose score is a bias.
    bias = jnp.pad(sinks[None, :, None, None], [(0, 0)] * 3 + [(k.shape[1], 0)])
    k, v = (jnp.pad(x, [(0, 0), (0, 1), (0, 0), (0, 0)]) for x in (k, v))
    is_seen = jnp.pad(is_seen, [(0, 0)] * 3 + [(0, 1)], constant_values=True)
    return jax.nn.dot_product_attention(q, k, v, bias, is_seen)

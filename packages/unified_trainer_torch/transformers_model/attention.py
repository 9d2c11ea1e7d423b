"""Keeps a model of Transformers from saving its attention scores, where flash attention cannot run."""

from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from unified_trainer_torch.layers.dispatch import Kernel
from unified_trainer_torch.rng import checkpoint_options

_sdpa: Any = AttentionInterface()["sdpa"]


def adapt_attention(model: Any, kernel: Kernel) -> None:
    """Replace the library's `sdpa` in this model, if the device's best kernel needs that."""
    function = {"efficient": _with_repeated_heads, "unfused": _recomputed}.get(kernel)
    if function and model.config._attn_implementation == "sdpa" and model._can_set_attn_implementation():
        name = f"sdpa_for_{kernel}"
        AttentionInterface.register(name, function)
        AttentionMaskInterface.register(name, AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation({"": name, **dict.fromkeys(_with_sdpa(model.config), name)})


def _with_repeated_heads(layer: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Any:
    """Repeat grouped heads, which the memory-efficient kernel does not take, and hide them from `sdpa`."""
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        layer = SimpleNamespace(is_causal=getattr(layer, "is_causal", True))
    return _sdpa(layer, q, k, v, *rest, **options)


def _recomputed(layer: Any, q: Tensor, *rest: Any, **options: Any) -> Any:
    return checkpoint(_sdpa, layer, q, *rest, **checkpoint_options(q.device), **options)


def _with_sdpa(config: Any) -> list[str]:
    """Return the names of the parts of a composite model, such as its language model, that use `sdpa`."""
    parts = {name: getattr(config, name) for name in config.sub_configs}
    return [name for name, part in parts.items() if part and part._attn_implementation == "sdpa"]

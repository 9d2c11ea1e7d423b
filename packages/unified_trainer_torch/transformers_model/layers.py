"""Finds the layers of a model of Transformers that can take an adapter, by what they do."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from unified_trainer.models.lora import Layers, LoraConfig, block_of
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.names import is_named
from unified_trainer_torch.frozen import is_linear, shape_of


def adapted_layers(model: Any, lora: LoraConfig) -> Layers:
    head = model.get_output_embeddings()
    linear = {name: one for name, one in model.named_modules() if is_linear(one) and one is not head}
    called, bypassed = _uses(model, linear)
    layers = {name: shape_of(one) for name, one in linear.items() if name not in bypassed}
    for target in lora.targets or ():
        if name := next((name for name in bypassed if is_named(name, [target])), None):
            raise InputError(
                f"`model.lora.targets` has `{target}`, but the model reads the matrix of `{name}` without "
                f"calling the layer, so an adapter there would do nothing. Remove it, or give longer names."
            )
    if not layers:
        raise InputError("`model.lora` is set, but the model has no plain linear layer to adapt. Remove it.")
    if lora.layers:  # An encoder may come before the language model or after it, but text never reaches it.
        stacks = {block[0] for name in called if (block := block_of(name))}
        layers = {name: one for name, one in layers.items() if (block_of(name) or [None])[0] in stacks}
    return lora.choose(layers)


@torch.no_grad()
def make_plain(model: nn.Module) -> None:
    """A subclass of `nn.Linear` that computes nothing else, as Falcon's, becomes an `nn.Linear`."""
    for layer in model.modules():
        if not isinstance(layer, nn.Linear) or is_linear(layer) or layer.forward.__code__.co_argcount != 2:
            continue
        if type(layer).forward is not nn.Linear.forward and layer.state_dict().keys() <= {"weight", "bias"}:
            x = torch.linspace(-100, 100, 2 * layer.in_features).view(1, 2, -1).to(layer.weight)
            own, plain = layer(x), F.linear(x, layer.weight, layer.bias)
            rounding = 8 * torch.finfo(plain.dtype).eps * plain.abs().max()
            if getattr(own, "shape", None) == plain.shape and (own - plain).abs().max() < rounding:
                layer.__class__ = nn.Linear


def _uses(model: Any, linear: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The layers that are called on a text, and those whose matrix is used without them."""
    called: set[nn.Module] = set()
    with ExitStack() as stack, torch.no_grad():
        for layer in linear.values():
            stack.enter_context(layer.register_forward_pre_hook(lambda one, _: called.add(one)))
        with _Operands() as operands:
            model(input_ids=torch.tensor([[1, 2, 3, 4]]), use_cache=False)
    # On a GPU, Mamba's fused kernel takes over this one too.
    fused = [
        getattr(one, "out_proj", 0) for one in model.modules() if hasattr(one, "A_log") and hasattr(one, "D")
    ]
    return [name for name, one in linear.items() if one in called], [
        name
        for name, one in linear.items()
        if one in fused or (id(one.weight) in operands.ids and one not in called)
    ]


class _Operands(TorchFunctionMode):
    """Notes each parameter from which a tensor is computed."""

    def __init__(self) -> None:
        self.ids: set[int] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if isinstance(result, Tensor):
            self.ids.update(id(one) for one in (*args, *kwargs.values()) if isinstance(one, nn.Parameter))
        return result

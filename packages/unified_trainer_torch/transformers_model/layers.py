"""Finds the layers of a model of Transformers that can take an adapter, by what they do."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from unified_trainer.models.lora import Layers, LoraConfig, block_of
from unified_trainer.models.parameter import has_dotted_suffix
from unified_trainer.utils.errors import InputError
from unified_trainer_torch.frozen import is_linear, shape_of


def adapted_layers(model: Any, lora: LoraConfig) -> Layers:
    head = model.get_output_embeddings()
    linear = {name: layer for name, layer in model.named_modules() if is_linear(layer) and layer is not head}
    called, bypassed = _trace_layers(model, linear)
    layers = {name: shape_of(layer) for name, layer in linear.items() if name not in bypassed}
    for target in lora.targets or ():
        if name := next((name for name in bypassed if has_dotted_suffix(name, [target])), None):
            raise InputError(
                f"`model.lora.targets` has `{target}`, but the model reads the matrix of `{name}` without "
                f"calling the layer, so an adapter there would do nothing. Remove it, or give longer names."
            )
    if not layers:
        raise InputError("`model.lora` is set, but the model has no plain linear layer to adapt. Remove it.")
    if lora.layers:  # An encoder may come before the language model or after it, but text never reaches it.
        stacks = {_stack_of(name) for name in called} - {None}
        layers = {name: shape for name, shape in layers.items() if _stack_of(name) in stacks}
    return lora.choose(layers)


def _stack_of(name: str) -> str | None:
    block = block_of(name)
    return block[0] if block else None


@torch.no_grad()
def simplify_linears(model: nn.Module) -> nn.Module:
    """Turn each subclass of `nn.Linear` that computes nothing else into an `nn.Linear`, in place."""
    for layer in model.modules():
        if not isinstance(layer, nn.Linear) or is_linear(layer) or layer.forward.__code__.co_argcount != 2:
            continue
        if type(layer).forward is not nn.Linear.forward and layer.state_dict().keys() <= {"weight", "bias"}:
            x = torch.linspace(-100, 100, 2 * layer.in_features).view(1, 2, -1).to(layer.weight)
            actual, plain = layer(x), F.linear(x, layer.weight, layer.bias)
            rounding = 8 * torch.finfo(plain.dtype).eps * plain.abs().max()
            if getattr(actual, "shape", None) == plain.shape and (actual - plain).abs().max() < rounding:
                layer.__class__ = nn.Linear
    return model


def _trace_layers(model: Any, linear: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Return the layers that are called on a text, and those whose matrix is used without calling them."""
    called: set[nn.Module] = set()
    with ExitStack() as stack, torch.no_grad():
        for layer in linear.values():
            stack.enter_context(layer.register_forward_pre_hook(lambda module, _: called.add(module)))
        with _Operands() as operands:
            model(input_ids=torch.tensor([[1, 2, 3, 4]]), use_cache=False)
    # On a GPU, Mamba's fused kernel takes over this one too.
    mixers = [layer for layer in model.modules() if hasattr(layer, "A_log") and hasattr(layer, "D")]
    bypassed = {getattr(mixer, "out_proj", None) for mixer in mixers}
    bypassed |= {layer for layer in linear.values() if id(layer.weight) in operands.ids} - called
    return (
        [name for name, layer in linear.items() if layer in called],
        [name for name, layer in linear.items() if layer in bypassed],
    )


class _Operands(TorchFunctionMode):
    """Notes each parameter from which a tensor is computed."""

    def __init__(self) -> None:
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            self.ids.update(id(arg) for arg in (*args, *kwargs.values()) if isinstance(arg, nn.Parameter))
        return result

"""Finds the layers of a model of Transformers that can take an adapter, by what they do."""

import re
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from unified_trainer.models.adapter import AdapterPlan
from unified_trainer.models.adapter_choice import plan_adapter
from unified_trainer.models.lora import LoraConfig
from unified_trainer.models.outline import Outline, block_of
from unified_trainer.models.parameter import Parameter, has_dotted_suffix
from unified_trainer.utils.errors import InputError
from unified_trainer_torch.frozen import is_linear, shape_of

_ROUTER = re.compile("Router|Gate$|Gating$")
"""The names of the classes that multiply by their own `weight` to choose experts."""


def outline_of(model: Any) -> Outline:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    names = {layer: name for name, layer in model.named_modules()}
    parameters = {name: Parameter(name, tuple(weight.shape)) for name, weight in model.named_parameters()}
    for name, buffer in model.named_buffers():
        path, _, leaf = name.rpartition(".")
        if leaf not in model.get_submodule(path)._non_persistent_buffers_set:
            parameters[name] = Parameter(name, tuple(buffer.shape), trains=False)
    layers: dict[str, tuple[int, ...]] = {}
    bare: set[str] = set()
    transposed: set[str] = set()
    for module, path in names.items():
        if isinstance(module, nn.Linear) or is_linear(module):
            own = {} if module is head else {path: shape_of(module)}
            is_transposed = not isinstance(module, nn.Linear)
        else:
            own, is_transposed = _bare_matrices(module, path), getattr(module, "is_transposed", False)
            bare.update(own)
        layers |= own
        transposed.update(own if is_transposed else ())
    per_layer = [name for name in names.values() if name.endswith("embed_tokens_per_layer")]
    return Outline(
        parameters=parameters,
        layers=layers,
        optional=frozenset(bare),
        bare=frozenset(bare),
        transposed=frozenset(transposed),
        embeddings=(names[embedding], *per_layer),
        head=names.get(head, Outline.head),
        is_tied=getattr(head, "weight", None) is getattr(embedding, "weight", False),
    )


def _bare_matrices(module: nn.Module, path: str) -> dict[str, tuple[int, ...]]:
    """Return the shapes of a module's stacked experts, or of its matrix if it is a router."""
    shapes = {name: tuple(weight.shape) for name, weight in module.named_parameters(recurse=False)}
    if len(shapes.get("weight", ())) == 2 and _ROUTER.search(type(module).__name__):
        return {path: shapes["weight"]}
    order = -1 if getattr(module, "is_transposed", False) else 1
    return {
        f"{path}.{name}": (shape[0], *shape[1:][::order])
        for name, shape in shapes.items()
        if len(shape) == 3 and name.endswith("_proj")
    }


def plan_for(model: Any, lora: LoraConfig) -> AdapterPlan:
    """Return what trains in a model that has its weights. Only layers that it calls take an adapter."""
    outline, modules = outline_of(model), dict(model.named_modules())
    linear = {name: modules[name] for name in outline.layers if is_linear(modules.get(name, model))}
    called, bypassed = _trace_layers(model, linear)
    usable = linear.keys() - bypassed | outline.bare
    layers = {name: shape for name, shape in outline.layers.items() if name in usable}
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
    plan = plan_adapter(lora, replace(outline, layers=layers))
    if (bare := sorted(outline.bare & plan.layers.keys())) and (lora.dropout or lora.variant == "dora"):
        raise InputError(
            f"`model.lora.{'dropout' if lora.dropout else 'variant'}` cannot apply to `{bare[0]}`, whose "
            "matrix Transformers reads without a layer. Remove it, or name other `targets`."
        )
    return plan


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

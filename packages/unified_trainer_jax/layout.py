"""How the tensors of Flax's standard layers are stored: under torch's names, and in its layouts."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from unified_trainer.engine.layout import Shape, StoredForm

Path = tuple[str, ...]

_NORMS = (nnx.BatchNorm, nnx.LayerNorm, nnx.RMSNorm, nnx.GroupNorm, nnx.InstanceNorm)
_KINDS = {nnx.Linear: "linear", nnx.Conv: "conv", nnx.ConvTranspose: "conv_transpose", nnx.Embed: "other"}
_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "embedding": "weight",
    "mean": "running_mean",
    "var": "running_var",
}
_PROJECTIONS = ("query", "key", "value")
_CELLS = (nnx.LSTMCell, nnx.OptimizedLSTMCell, nnx.GRUCell)


def is_stock_cell(layer: Any) -> bool:
    """Return whether a layer is an LSTM or a GRU of NNX with the activations that torch's have."""
    return (
        isinstance(layer, _CELLS)
        and layer.gate_fn in (jax.nn.sigmoid, jax.lax.logistic, jax.scipy.special.expit)
        and layer.activation_fn in (jnp.tanh, jax.lax.tanh)
    )


def nnx_form(path: Path, shape: Shape, layers: Mapping[Path, Any]) -> StoredForm:
    """Return how an NNX tensor is stored. `layers` has each module of the model by its path."""
    owner, parent = layers.get(path[:-1]), layers.get(path[:-2]) if len(path) > 1 else None
    path = tuple(  # A `Sequential` has no `layers` in torch.
        key
        for depth, key in enumerate(path)
        if not (key == "layers" and isinstance(layers.get(path[:depth]), nnx.Sequential))
    )
    if isinstance(parent, nnx.MultiHeadAttention) and _is_like_torchs(parent):
        return _attention_form(path, shape)
    if isinstance(owner, nnx.ConvTranspose) and owner.transpose_kernel:
        return _form(path, shape, "conv")  # Its kernel is that of the convolution that it undoes.
    kind = next((name for layer, name in _KINDS.items() if isinstance(owner, layer)), None)
    if kind or isinstance(owner, _NORMS):
        return _form(path, shape, kind or "other")
    return StoredForm(".".join(path))


def linen_form(path: Path, shape: Shape, shapes: Mapping[Path, Shape]) -> StoredForm:
    """Return how a Linen variable is stored, judging by its names. `path` has no collection."""
    kernels = [shapes.get((*path[:-2], name, "kernel"), ()) for name in (*_PROJECTIONS, "out")]
    if len(path) > 1 and len(kernels[0]) == 3 and kernels[0] == kernels[1] == kernels[2] and kernels[3]:
        return _attention_form(path, shape)
    layer = path[-2] if len(path) > 1 else ""
    if path[-1] == "kernel" and len(shape) > 2 and layer.startswith(("DenseGeneral", "Einsum")):
        return StoredForm(".".join(path))
    if path[-1] == "scale" and (*path[:-1], "kernel") in shapes:
        return StoredForm(".".join(path))
    kind = "linear" if len(shape) == 2 else "conv_transpose" if layer.startswith("ConvTranspose") else "conv"
    return _form(path, shape, kind)


def _form(path: Path, shape: Shape, kind: str) -> StoredForm:
    name, rank = ".".join([*path[:-1], _NAMES.get(path[-1], path[-1])]), len(shape)
    if path[-1] != "kernel" or rank < 2:
        return StoredForm(name)
    if kind == "linear":  # [in, out], after the axes that a stack of layers adds
        return StoredForm(name, (*range(rank - 2), rank - 1, rank - 2))
    if kind == "conv":  # [*window, in, out]
        return StoredForm(name, (rank - 1, rank - 2, *range(rank - 2)))
    return StoredForm(name, (rank - 2, rank - 1, *range(rank - 2)), flip=tuple(range(2, rank)))


def _is_like_torchs(attention: Any) -> bool:
    kernels = {getattr(attention, name).kernel.shape for name in _PROJECTIONS}
    return len(kernels) == 1 and len(kernels.pop()) == 3


def _attention_form(path: Path, shape: Shape) -> StoredForm:
    """Return the form in torch's attention, which joins the projections and has no axis for the heads."""
    *parents, layer, leaf = path
    prefix = "".join(f"{parent}." for parent in parents)
    if layer in _PROJECTIONS:
        part = _PROJECTIONS.index(layer)
        if leaf == "kernel":
            return StoredForm(
                f"{prefix}in_proj_weight", (1, 2, 0), shape=(shape[1] * shape[2], shape[0]), part=part
            )
        return StoredForm(f"{prefix}in_proj_bias", shape=(shape[0] * shape[1],), part=part)
    if layer != "out":
        return _form(path, shape, "linear")
    if leaf == "kernel":
        return StoredForm(f"{prefix}out_proj.weight", (2, 0, 1), shape=(shape[2], shape[0] * shape[1]))
    return StoredForm(f"{prefix}out_proj.bias")

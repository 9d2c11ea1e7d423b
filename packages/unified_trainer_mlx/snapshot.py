"""A model for decoding: the engine's tensors in modules of its own, and copies of some in faster forms.

MLX has no product of fp32 with a narrower matrix, and on a CPU no fast one but in fp32. So it would cast each
such matrix again for every token, which moves more bytes than reading a wide copy does.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from unified_trainer.utils.memory import machine_limit
from unified_trainer_mlx import device, frozen
from unified_trainer_mlx.layers.base import Linear
from unified_trainer_mlx.layers.model import LanguageModel
from unified_trainer_mlx.layers.stacked import StackedLinear
from unified_trainer_mlx.packed import Matrix, PackedMatrix, matrix_of
from unified_trainer_mlx.tiles import Tiles

_FEW_ROWS = 32
"""Narrow tiles run on one core. With more rows, the plain product does as well there, and takes all cores."""


def copy_budget(held: int, processes: int) -> int:
    """Return the bytes for copies: a quarter of the memory that an engine's `held` bytes leave to a process.

    What happens to be free does not count, since a copy's product may round differently.
    """
    info = device.device_info()
    memory = info.memory or machine_limit().size
    return int(memory / (processes if info.shares_host_memory else 1) - held) // 4


def snapshot(model: LanguageModel, budget: int) -> LanguageModel:
    """Return a model that computes as this one does now. Its copies take up to `budget` bytes."""
    model = _with_own_modules(model)
    model.checkpoints_blocks = False
    for layer in _multiplying_layers(model):
        if "lora_magnitude_vector" in layer:
            mx.eval(gain := layer.gain(mx.array(0)))
            vars(layer)["fixed_gain"] = gain
        layer.is_frozen = True
        budget -= _add_copy(layer, model.dtype, budget)
    return model


def _with_own_modules(tree: Any) -> Any:
    """Copy the containers, and share the arrays. Building a model would draw from MLX's generator."""
    if isinstance(tree, list):
        return list(map(_with_own_modules, tree))
    if not isinstance(tree, nn.Module):
        return tree
    module = nn.Module.__new__(type(tree))
    vars(module).update(vars(tree))
    dict.update(module, {name: _with_own_modules(child) for name, child in tree.items()})
    return module


def _multiplying_layers(model: LanguageModel) -> Iterator[Any]:
    """Yield the layers with a matrix. Experts come last, since a token reads only a few of them."""
    _, head = model.norm_and_head()
    yield head
    for kind in (Linear, StackedLinear):
        yield from (layer for layer in model.modules() if isinstance(layer, kind) and layer is not head)


def _add_copy(layer: nn.Module, dtype: mx.Dtype, budget: int) -> int:
    """Give a layer a faster form of its matrix, if there is one within the budget. Return its bytes."""
    matrix, on_cpu, is_stacked = matrix_of(layer), device.on_cpu(), isinstance(layer, StackedLinear)
    if isinstance(matrix, PackedMatrix) and matrix.own_options and not on_cpu:
        for part in ("scales", "biases") if "biases" in layer else ():  # As MLX's product would, each time
            layer[part] = layer[part].astype(mx.result_type(layer[part].dtype, dtype))
        mx.eval(matrix_of(layer).parts)  # type: ignore[union-attr]
        return 0
    wanted, in_tiles = mx.float32 if on_cpu else dtype, on_cpu and not is_stacked
    is_ready = isinstance(matrix, mx.array) and matrix.dtype == dtype == wanted and not in_tiles
    if is_ready or math.prod(matrix.shape) * wanted.size > budget:
        return 0
    copy = matrix.astype(dtype).astype(wanted)
    if is_stacked:
        layer.weight, vars(layer)["format"] = copy, None
    elif in_tiles:
        copy = (tiles := Tiles(copy)).array
        layer.multiply = partial(_times_tiles, tiles=tiles, matrix=matrix)
    else:
        layer.multiply = partial(frozen.product, matrix=copy)
    mx.eval(copy)
    return copy.nbytes


def _times_tiles(x: mx.array, tiles: Tiles, matrix: Matrix) -> mx.array:
    is_many = x.size > _FEW_ROWS * x.shape[-1]
    if is_many and tiles.is_narrow and isinstance(matrix, mx.array) and x.dtype == mx.float32:
        return frozen.product(x, matrix)
    return tiles.multiply(x)

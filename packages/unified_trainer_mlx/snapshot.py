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

from unified_trainer.jobs.memory import machine_limit
from unified_trainer_mlx import device, frozen
from unified_trainer_mlx.layers.base import Linear
from unified_trainer_mlx.layers.model import LanguageModel
from unified_trainer_mlx.layers.stacked import StackedLinear
from unified_trainer_mlx.packed import Matrix, PackedMatrix, matrix_of
from unified_trainer_mlx.runtime import has_small_kernels

_TILE = 32
"""The outputs of a tile, which fill two of AVX-512's registers."""
_SMALL_PRODUCT = 100**3
"""Up to this many multiplications, OpenBLAS reads a matrix where it lies. Else it first makes a copy."""
_FEW_ROWS = 32
"""More rows make up for that copy, and the product then runs on all cores."""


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
        matrix = matrix_of(layer)
        if "lora_magnitude_vector" in layer:
            mx.eval(gain := layer.gain(mx.array(0)))
            vars(layer)["fixed_gain"] = gain
        layer.is_frozen = True
        budget -= _add_copy(layer, matrix, model.dtype, budget)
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


def _add_copy(layer: nn.Module, matrix: Matrix, dtype: mx.Dtype, budget: int) -> int:
    """Give a layer a faster form of its matrix, if there is one within the budget. Return its bytes."""
    on_cpu = mx.default_device() == mx.cpu
    if isinstance(matrix, PackedMatrix) and matrix.own_options and not on_cpu:
        return 0
    wanted = mx.float32 if on_cpu else dtype
    in_tiles = on_cpu and len(matrix.shape) == 2 and len(matrix) >= _TILE and has_small_kernels()
    is_ready = isinstance(matrix, mx.array) and matrix.dtype == dtype == wanted and not in_tiles
    if is_ready or math.prod(matrix.shape) * wanted.size > budget:
        return 0
    copy = matrix.astype(dtype).astype(wanted)
    if isinstance(layer, StackedLinear):
        layer.weight, vars(layer)["format"] = copy, None
    elif in_tiles:
        copy = mx.pad(copy, [(0, -len(copy) % _TILE), (0, 0)]) if len(copy) % _TILE else copy
        copy = mx.contiguous(mx.unflatten(copy, 0, (-1, _TILE)).swapaxes(1, 2))
        vars(layer)["multiply"] = partial(_times_tiles, tiles=copy, matrix=matrix)
    else:
        vars(layer)["multiply"] = partial(_times_copy, transposed=copy.T)
    mx.eval(copy)
    return copy.nbytes


def _times_copy(x: mx.array, transposed: mx.array) -> mx.array:
    return (x @ transposed).astype(x.dtype)


def _times_tiles(x: mx.array, tiles: mx.array, matrix: Matrix) -> mx.array:
    """Return `x @ matrix.T` from the matrix as fp32 tiles [count, in, `_TILE`], in small products."""
    *leading, width = x.shape
    rows, most = math.prod(leading), max(1, _SMALL_PRODUCT // (_TILE * width))
    if rows > _FEW_ROWS and isinstance(matrix, mx.array) and x.dtype == mx.float32:
        return frozen.product(x, matrix)
    if rows == 1:
        y = (x @ tiles).reshape(*leading, -1)
    else:
        groups = -(-rows // most)
        grouped = x.reshape(rows, width)
        grouped = mx.pad(grouped, [(0, -rows % groups), (0, 0)]) if rows % groups else grouped
        y = (grouped.reshape(groups, -1, width) @ tiles[:, None]).flatten(1, 2)
        y = y.swapaxes(0, 1)[:rows].reshape(*leading, -1)
    return (y[..., : len(matrix)] if len(matrix) % _TILE else y).astype(x.dtype)

"""Data parallel, through mlx.distributed."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map

from unified_trainer.distributed.addresses import LOOPBACK
from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.distributed.gathering import Words
from unified_trainer.distributed.world import RankInfo, World, ring_addresses
from unified_trainer.utils.errors import InputError
from unified_trainer_mlx.tensors import Tensors


def init_distributed(rank_info: RankInfo, assignment: DeviceAssignment) -> World:
    group = mx.distributed.init()
    if (group.rank(), group.size()) != (rank_info.rank, rank_info.processes):
        raise InputError(
            "MLX does not find the other processes. Start them with `mlx.launch --backend ring`."
        )
    ring = ring_addresses()
    return World.over(_gather, rank_info, ring[rank_info.rank] if ring else LOOPBACK)


def mean_over_ranks(tree: Any) -> Any:
    """Average a tree over the ranks, at once so that all keep one order."""
    leaves: list[mx.array] = []  # In a dict, MLX would take the dots of a name for nesting.
    tree_map(leaves.append, tree)
    mx.eval(means := nn.average_gradients(leaves))
    remaining = iter(means)
    return tree_map(lambda _: next(remaining), tree)


def from_first(tensors: Tensors) -> Tensors:
    """Return rank 0's tensors. MLX has no broadcast, so the others add zeros."""
    is_main = mx.distributed.init().rank() == 0
    found = {}
    for name, tensor in tensors.items():
        summand = tensor.astype(mx.uint8) if tensor.dtype == mx.bool_ else tensor
        total = mx.distributed.all_sum(summand if is_main else mx.zeros_like(summand))
        found[name] = total.astype(tensor.dtype)
        mx.eval(found[name])
    return found


def _gather(words: Words) -> Words:
    return np.array(mx.distributed.all_gather(mx.array(words), stream=mx.cpu)).reshape(-1, len(words))

"""Finds this process's share of the training batches, without importing torch."""

import sys
import traceback
from typing import Any, NamedTuple


class Shard(NamedTuple):
    rank: int = 0
    world_size: int = 1


def process_group() -> Shard | None:
    """Return this process's place in `torch.distributed`, or None if that has not been started."""
    group = sys.modules.get("torch.distributed")
    if group is None or not (group.is_available() and group.is_initialized()):
        return None
    return Shard(group.get_rank(), group.get_world_size())


def is_read_by_accelerate() -> bool:
    """Return whether a loader from `Accelerator.prepare` is among the callers. It shares out what it reads.

    `prepare` puts the data set into a new loader and leaves no mark on it, so only the call stack can tell.
    """
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == "accelerate.data_loader" for frame, _ in frames)


def is_split_by_node(data: Any) -> bool:
    """Return whether the data is a stream that `datasets` has split among the ranks already."""
    return getattr(data, "_distributed", None) is not None

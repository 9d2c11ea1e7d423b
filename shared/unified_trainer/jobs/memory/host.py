"""The host's memory, sizes that it cannot hold, and what to tell a user whose memory has run out."""

import math
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from unified_trainer.config.schema import RunConfig
from unified_trainer.models import ModelConfig
from unified_trainer.utils.allocator import status_bytes
from unified_trainer.utils.errors import InputError

ADVICE = (
    "Lower `training.micro_batch_size` (for `eval` and `generate`, `--batch-size`) or `data.seq_len`, or "
    "set `training.activation_checkpointing: true` or `training.precision: bf16`. For a pretrained model, "
    "set `model.lora`, with `model.quantization` or `model.frozen_dtype: bf16`; for a new one, lower its "
    "size."
)
_EXHAUSTED = re.compile(
    r"out of memory|RESOURCE_EXHAUSTED|bad_alloc|_ALLOC_FAILED|Insufficient Memory"
    r"|(can't|cannot|unable to|attempting to) allocate",
    re.IGNORECASE,
)
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_BYTES_OF_A_BLOCK = 2**16
"""About what the Python objects of one block take, without its tensors."""


class Limit(NamedTuple):
    """A limit on the host's memory, and how much of it this process has used already."""

    size: float
    used: int = 0


def check_sizes(config: RunConfig) -> None:
    """Refuse, before the data is read, a new model or a batch that cannot even pass through the host."""
    if not isinstance(model := config.model, ModelConfig):
        return
    batch = 8 * config.training.batch_size * config.data.seq_len
    _require(batch, "`training.batch_size` and `data.seq_len` make a batch", "Lower them.")
    # By arithmetic, since even a list of the parameters could be too long.
    two, three = (parameter_count(model.model_copy(update={"layers": count})) for count in (2, 3))
    weights = 4 * (two + (model.layers - 2) * (three - two)) // config.parallel.shard_count
    if model.pretrained:  # The estimate may yet find settings with which it fits.
        weights = 0
    needs = max(weights, _BYTES_OF_A_BLOCK * model.layers)
    _require(needs, "`model.layers` and `model.width` make a model", "Lower them.")


def bytes_to_train(optimizer: str) -> int:
    """Return the bytes that a parameter takes with its gradient and the optimizer's state."""
    return 4 * (2 + {"adamw": 2, "muon": 1, "sgd": 0}[optimizer])


def check_pretrained_fits(needs: int) -> None:
    fix = "Set `model.lora`, with `model.frozen_dtype: bf16`, or name a smaller model."
    _require(needs, "`model.pretrained` needs memory", fix)


def parameter_count(model: ModelConfig) -> int:
    return sum(math.prod(parameter.shape) for parameter in model.parameters())


def is_out_of_memory(error: Exception) -> bool:
    """Return whether an error says so, in the wording of any framework."""
    return isinstance(error, MemoryError) or bool(_EXHAUSTED.search(str(error)))


def in_units(size: float) -> str:
    if size < 2**30:
        return f"{math.ceil(size / 2**20):,} MiB"
    return f"{size / 2**30:,.{2 if size < 10 * 2**30 else 1}f} GiB"


def machine_limit() -> Limit:
    """Return the memory that the processes of this machine, or of its container, have between them."""
    if sys.platform == "win32":
        return Limit(math.inf)
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # No limit is written as "max".
            sizes.append(int(Path(file).read_text()))
    return Limit(min(sizes), status_bytes("RssAnon"))


def process_limits() -> list[Limit]:
    """Return the limits that `ulimit` has set, which each process has for itself."""
    if sys.platform == "win32":
        return []
    import resource

    kinds = {"VmData": resource.RLIMIT_DATA, "VmSize": resource.RLIMIT_AS}
    limits = (Limit(resource.getrlimit(kind)[0], status_bytes(name)) for name, kind in kinds.items())
    return [limit for limit in limits if 0 < limit.size < 2**62]


def _require(needs: int, what: str, fix: str) -> None:
    if needs > (memory := min(limit.size for limit in (machine_limit(), *process_limits()))):
        raise InputError(f"{what} of {in_units(needs)}, but this machine has {in_units(memory)}. {fix}")

"""Sizes that cannot fit, and what to tell a user whose memory has run out."""

import logging
import math
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from unified_trainer.config.schema import RunConfig
from unified_trainer.engine.targets import chunk_size
from unified_trainer.models import ModelConfig
from unified_trainer.utils.errors import InputError

log = logging.getLogger(__name__)

ADVICE = (
    "Lower `training.micro_batch_size` (for `eval`, `--batch-size`) or `data.seq_len`, or set "
    "`training.activation_checkpointing: true` or `training.precision: bf16`. For a pretrained model, set "
    "`model.lora`, with `model.frozen_dtype: bf16`; for a new one, lower its size."
)
_EXHAUSTED = re.compile(
    r"out of memory|RESOURCE_EXHAUSTED|bad_alloc|_ALLOC_FAILED|Insufficient Memory"
    r"|(can't|cannot|unable to|attempting to) allocate",
    re.IGNORECASE,
)
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_STATES_IN_A_BLOCK = 10
"""The fewest arrays of the residual stream's size that a block keeps for the backward pass."""


def check_fits_in_memory(config: RunConfig, *, with_state: bool = False) -> None:
    """Refuse a model or a batch that the host cannot hold.

    On any device, the weights and a whole batch pass through the host. `with_state` is for a CPU run, whose
    optimizer state and activations stay there too.
    """
    if not isinstance(model := config.model, ModelConfig):
        return
    batch = 8 * config.training.batch_size * config.data.seq_len
    _require(batch, "`training.batch_size` and `data.seq_len` make a batch", "Lower them.")
    # By arithmetic, since even a list of the parameters could be too long.
    two, three = (parameter_count(model.model_copy(update={"layers": count})) for count in (2, 3))
    per_parameter = bytes_to_train(config.optimizer.name) if with_state else 4
    if model.lora:
        per_parameter = 4 if model.frozen_dtype == "fp32" else 2
    needs = per_parameter * (two + (model.layers - 2) * (three - two))
    if config.parallel.shards:  # This machine may have only one of the shards.
        needs //= config.parallel.devices
    if model.pretrained:
        check_pretrained_fits(needs)
    _require(needs, "`model.layers` and `model.width` make a model", "Lower them.")
    # The system ends a process without a word, and MLX on a CPU crashes. Short rows may need less.
    needs += _activations(config, model, _STATES_IN_A_BLOCK)
    if with_state and needs > _memory():
        message = "A step of full rows needs over %s, but this machine has %s, so the run may be killed. %s"
        log.warning(message, in_units(needs), in_units(_memory()), ADVICE)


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


def estimate_memory(config: RunConfig, trained: int, frozen: int) -> tuple[int, int]:
    """Return the bytes on one device: those of the state, and those of a built-in model's activations."""
    model, training = config.model, config.training
    per_trained = bytes_to_train(config.optimizer.name)
    if training.ema_decay:
        per_trained += 4
    if config.optimizer.momentum and config.optimizer.name == "sgd":
        per_trained += 4
    per_frozen = 2 if model.lora and model.frozen_dtype != "fp32" else 4
    shards = config.parallel.devices if config.parallel.shards else 1
    state = (per_trained * trained + per_frozen * frozen) // shards
    if not isinstance(model, ModelConfig):
        return state, 0
    blocks = model.architecture().blocks
    kept = max(block.mixer.saved_activations() + block.ffn.saved_activations() for block in blocks)
    chunk = chunk_size(model.vocab_size, training.resolved_precision, on_cpu=False)
    tokens = min(_tokens_at_a_time(config), chunk)
    return state, _activations(config, model, kept) + 8 * tokens * model.vocab_size


def _tokens_at_a_time(config: RunConfig) -> int:
    rows = min(config.training.rows_at_a_time, -(-config.training.batch_size // config.parallel.devices))
    return rows * config.data.seq_len


def _activations(config: RunConfig, model: ModelConfig, states: float) -> int:
    """Return the bytes of activations, if a block keeps `states` arrays of the residual stream's size."""
    training, blocks = config.training, (model.lora and model.lora.layers) or model.layers
    kept = blocks + states if training.activation_checkpointing else blocks * states
    return round((4 if training.precision == "fp32" else 2) * kept * _tokens_at_a_time(config) * model.width)


def _require(needs: int, what: str, fix: str) -> None:
    if needs > (memory := _memory()):
        raise InputError(f"{what} of {in_units(needs)}, but this machine has {in_units(memory)}. {fix}")


def in_units(size: float) -> str:
    if size < 2**30 / 4:
        return f"{math.ceil(size / 2**20)} MiB"
    return f"{size / 2**30:,.{int(size < 10 * 2**30)}f} GiB"


def _memory() -> float:
    """Return the machine's memory in bytes, or what a container or `ulimit` leaves to this process."""
    if sys.platform == "win32":
        return math.inf
    import resource

    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS)]
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # No limit is written as "max".
            limits.append(int(Path(file).read_text()))
    return min(limit for limit in limits if limit > 0)

"""Refuses sizes that the host cannot hold, and has what to tell a user whose memory has run out."""

import math

from unified_trainer.config.schema import RunConfig
from unified_trainer.models import ModelConfig
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.memory import in_units, machine_limit, process_limits

OUT_OF_MEMORY_ADVICE = (
    "Lower `training.micro_batch_size` (for `eval` and `generate`, `--batch-size`) or `data.seq_len`, or "
    "set `training.activation_checkpointing: true` or `training.precision: bf16`. For a pretrained model, "
    "set `model.lora`, with `model.quantization` or `model.frozen_dtype: bf16`; for a new one, lower its "
    "size."
)
_BYTES_OF_A_BLOCK = 2**16
"""About what the Python objects of one block take, without its tensors."""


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


def _require(needs: int, what: str, fix: str) -> None:
    if needs > (memory := min(limit.size for limit in (machine_limit(), *process_limits()))):
        raise InputError(f"{what} of {in_units(needs)}, but this machine has {in_units(memory)}. {fix}")

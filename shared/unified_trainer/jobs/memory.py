"""Sizes that cannot fit, and what to tell a user whose memory has run out."""

import math
import os
import re

from unified_trainer.config.schema import RunConfig
from unified_trainer.errors import InputError
from unified_trainer.models import ModelConfig

ADVICE = "Lower `training.micro_batch_size` (for `eval`, `--batch-size`), the row length or the model's size."
_EXHAUSTED = re.compile(r"out of memory|RESOURCE_EXHAUSTED|(can't|unable to|attempting to) allocate", re.I)


def check_fits_in_memory(config: RunConfig) -> None:
    """On any device, the weights and a whole batch pass through the host."""
    if not hasattr(os, "sysconf") or config.model.type == "custom":
        return
    memory, model = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), config.model
    needs = 8 * config.training.batch_size * config.data.seq_len
    what = "`training.batch_size` and `data.seq_len` make a batch"
    if needs <= memory:
        # By arithmetic, since even a list of the parameters could be too long.
        two, three = (parameter_count(model.model_copy(update={"layers": count})) for count in (2, 3))
        needs = 4 * (two + (model.layers - 2) * (three - two))
        what = "`model.layers` and `model.width` make a model"
    if needs > memory:
        raise InputError(
            f"{what} of {needs / 2**30:,.0f} GiB, but this machine has {memory / 2**30:,.0f} GiB. Lower them."
        )


def parameter_count(model: ModelConfig) -> int:
    return sum(math.prod(parameter.shape) for parameter in model.parameters())


def is_out_of_memory(error: Exception) -> bool:
    """Each framework has an error and a wording of its own."""
    return isinstance(error, MemoryError) or bool(_EXHAUSTED.search(str(error)))

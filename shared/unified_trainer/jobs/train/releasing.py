"""Frees a run's model as `train` ends, so that the next run in the process has the memory."""

import gc
import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from unified_trainer.checkpoint.run_folder import RunFolder
from unified_trainer.models import ModelConfig
from unified_trainer.utils.errors import InputError, Interrupted, RunError
from unified_trainer.utils.memory import is_out_of_memory

_SMALL = 2**20
"""A model with fewer numbers is left to Python's own collections, as a full one may take half a second."""


@contextmanager
def releasing_the_model(folder: Path) -> Iterator[None]:
    """Collect the engine of the run in `folder` after the block. It refers to itself, and so outlives it.

    A notebook keeps the last error, whose frames hold the engine too. They are emptied, unless the error is
    one that a user may want to debug.
    """
    try:
        yield
    except BaseException as error:
        is_expected = isinstance(error, InputError | RunError | Interrupted | KeyboardInterrupt)
        is_full = isinstance(error, Exception) and is_out_of_memory(error)
        if is_expected or is_full:
            traceback.clear_frames(error.__traceback__)
        if is_full or isinstance(error, KeyboardInterrupt) or (is_expected and _is_large(folder)):
            gc.collect()
        raise
    if _is_large(folder):
        gc.collect()


def _is_large(folder: Path) -> bool:
    """Tell by the newest checkpoint whether the model is worth a collection. An adapter's base counts."""
    with suppress(InputError, OSError):
        if (manifest := RunFolder(folder).newest_manifest()) and manifest.config:
            if isinstance(model := manifest.config.model, ModelConfig):
                return sum(math.prod(parameter.shape) for parameter in model.parameters()) > _SMALL
            shapes = (tensor.shape for group in manifest.tensors.values() for tensor in group.values())
            return manifest.base is not None or sum(map(math.prod, shapes)) > _SMALL
    return False

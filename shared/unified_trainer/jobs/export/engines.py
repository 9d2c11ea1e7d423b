"""Loads the models with which an export is compared, one at a time."""

import gc
import math
from pathlib import Path

from unified_trainer.engine.layout import TensorSpec
from unified_trainer.engine.protocol import LanguageEngine
from unified_trainer.jobs.model_loading import (
    frozen_base,
    load_engine,
)
from unified_trainer.model_io.export import Export
from unified_trainer.model_io.loading import LoadOptions, open_model
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.plugins.backends import Backend, choose_backend
from unified_trainer.utils.dtypes import numpy_dtype
from unified_trainer.utils.errors import RunError
from unified_trainer.utils.memory import in_units, machine_limit, process_limits

_HEADROOM = 1.25
"""The factor on a model's weights for what computing with them takes."""
_WORTH_COLLECTING = 2**26


def make_room(saved: SavedModel, *, widens: bool = False) -> None:
    """Free the model before, and refuse one that cannot fit: the system would end us without a word."""
    frozen = None if widens else frozen_base(saved.config, saved, trains=False)
    formats, stored = frozen.formats if frozen else {}, frozen.saved.stored_specs() if frozen else {}

    def size(name: str, spec: TensorSpec) -> int:
        if name in formats:
            return math.prod(formats[name].packed_shape(spec.shape))
        return math.prod(spec.shape) * (numpy_dtype(spec.dtype).itemsize if name in stored else 4)

    needs = _HEADROOM * sum(size(*one) for one in (stored or saved.specs()).items())
    if needs > (memory := min(limit.size for limit in (machine_limit(), *process_limits()))):
        raise RunError(f"it needs about {in_units(needs)} of memory, and there is {in_units(memory)}")
    if needs > _WORTH_COLLECTING:
        gc.collect()  # An engine refers to itself, and so outlives its last use.


def open_written(path: Path, job: Export) -> SavedModel:
    """Open an export as the kind of model that it was made from."""
    in_transformers = job.saved.config.type == "transformers"
    return open_model(
        path, LoadOptions(in_transformers=in_transformers, trust_code=job.trust_code), hub=False
    )


def backend_for(job: Export) -> Backend:
    return choose_backend("auto", job.saved.run.backend if job.saved.run else None, job.saved.config)


def engine_of(model: SavedModel, job: Export) -> LanguageEngine:
    """Load the run, or what was made of it, on the run's backend."""
    make_room(model)
    return load_engine(model, backend_for(job).name, ema=job.ema and model is job.saved)

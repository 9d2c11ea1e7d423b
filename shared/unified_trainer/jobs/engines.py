"""Builds a config's engine on one backend, for `train`, `parity` and `eval`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from unified_trainer.config.schema import RunConfig
from unified_trainer.dataflow import global_rng
from unified_trainer.distributed.assignment import SINGLE_DEVICE, DeviceAssignment
from unified_trainer.engine.custom_model import CustomModel
from unified_trainer.engine.protocol import Engine
from unified_trainer.jobs.data.opening import build_reader
from unified_trainer.jobs.model_loading import language_engine
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.plugins.backends import Backend
from unified_trainer.utils.seeds import derive_seed


@contextmanager
def custom_model_scope(
    config: RunConfig, backend: Backend | None, *, dropout: bool = True
) -> Iterator[CustomModel | None]:
    """Yield a user's model code, or None for any other model. The global generators are seeded meanwhile."""
    if config.model.type != "custom":
        yield None
        return
    assert backend is not None
    backend.load()  # MLX has to be set up before the user's module imports it.
    custom_model = CustomModel.load(config, backend.name, backend.code_fallback, backend.loss_extras)
    with global_rng.seeded(derive_seed(config.seed, "data") >> 32):
        size = build_reader(config).tokenizer.size if config.data.train else None
        yield replace(custom_model, dropout=dropout, vocab_size=size)


def build_engine(
    config: RunConfig,
    backend: Backend,
    custom_model: CustomModel | None,
    saved: SavedModel | None = None,
    assignment: DeviceAssignment = SINGLE_DEVICE,
) -> Engine:
    if config.model.type == "custom":
        assert custom_model is not None
        with global_rng.preserved():  # Its random numbers must not change those of the data.
            return backend.load().build_custom(replace(custom_model, assignment=assignment))
    # A model of Transformers may have dropout in its own settings.
    settings, dropout = (config.optimizer, config.training), config.objective.reads == "tokens"
    return language_engine(config.model, backend, saved, *settings, assignment, dropout=dropout)

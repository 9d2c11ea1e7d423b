"""What `train`, `parity` and `eval` need of a config on one backend."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from unified_trainer.backends import Backend
from unified_trainer.checkpoint.model import SavedModel
from unified_trainer.config.schema import RunConfig
from unified_trainer.data.sources import reader_of
from unified_trainer.dataflow import ambient
from unified_trainer.engine.port import Port
from unified_trainer.engine.protocol import Engine
from unified_trainer.jobs.opening import language_engine
from unified_trainer.parallel.share import WHOLE, Share
from unified_trainer.seeds import derive_seed


@contextmanager
def users_code(config: RunConfig, backend: Backend | None, *, dropout: bool = True) -> Iterator[Port | None]:
    """None for a built-in model. Within this, the global generators follow from the run's seed."""
    if config.model.type != "custom":
        yield None
        return
    assert backend is not None
    backend.load()  # MLX has to be set up before the user's module imports it.
    port = Port.load(config, backend.name, backend.code_of, backend.loss_extras)
    with ambient.undisturbed():
        ambient.seed(derive_seed(config.seed, "data") >> 32)
        size = reader_of(config).tokenizer.size if config.data.train else None
        yield replace(port, dropout=dropout, vocab_size=size)


def build_engine(
    config: RunConfig,
    backend: Backend,
    port: Port | None,
    saved: SavedModel | None = None,
    share: Share = WHOLE,
) -> Engine:
    if config.model.type == "custom":
        assert port is not None
        with ambient.undisturbed():  # What it draws must not move the data.
            return backend.load().build_custom(replace(port, share=share))
    return language_engine(config.model, backend, saved, config.optimizer, config.training, share)

"""Describe a training run once, train it on any backend, and continue it on any other.

The names in `__all__` are the public interface. Every submodule is private to the project.
"""

from unified_trainer.config.schema import RunConfig
from unified_trainer.dataflow.pipeline import Data
from unified_trainer.dataflow.profiles import Dataflow
from unified_trainer.jobs.evaluate.evaluate import evaluate
from unified_trainer.jobs.export.call import export
from unified_trainer.jobs.generate import generate
from unified_trainer.jobs.resolve.config import load_config
from unified_trainer.jobs.train.train import TrainResult, train
from unified_trainer.model_io.loading import load_weights
from unified_trainer.utils.errors import DataflowError, InputError, Interrupted, RunError

__all__ = [
    "Data",
    "Dataflow",
    "DataflowError",
    "InputError",
    "Interrupted",
    "RunConfig",
    "RunError",
    "TrainResult",
    "evaluate",
    "export",
    "generate",
    "load_config",
    "load_weights",
    "train",
]

"""The Lightning backend: torch's engines, with their loop driven by a `lightning.Trainer`."""

from typing import Any

import lightning

from unified_trainer.engine.custom_model import CustomModel
from unified_trainer.engine.protocol import Engine, LanguageEngine
from unified_trainer.engine.recipe import Recipe
from unified_trainer.models import ModelConfig
from unified_trainer_lightning.fit import fit
from unified_trainer_torch import backend as torch_backend
from unified_trainer_torch.backend import describe_kernels as describe_kernels
from unified_trainer_torch.backend import profiler as profiler
from unified_trainer_torch.custom import TorchCustomEngine
from unified_trainer_torch.device import device_info as device_info
from unified_trainer_torch.device import only_cpu as only_cpu
from unified_trainer_torch.device import peak_memory as peak_memory
from unified_trainer_torch.distributed import init_distributed as init_distributed
from unified_trainer_torch.footprint import footprint as footprint
from unified_trainer_torch.self_check import reset as reset
from unified_trainer_torch.self_check import wkv7_paths as wkv7_paths


def _driven_by_lightning(engine_class: type) -> Any:
    """Return a subclass of one of torch's engines whose `drive` goes through Lightning."""
    return type(f"Lightning{engine_class.__name__}", (engine_class,), {"drive": fit})


def build_custom(custom_model: CustomModel) -> Engine:
    return _driven_by_lightning(TorchCustomEngine)(custom_model)


def build_engine(model: ModelConfig, recipe: Recipe) -> LanguageEngine:
    return _driven_by_lightning(torch_backend.language_engine(recipe))(model, recipe)


def build_transformers(model: Any, saved: Any, recipe_for: Any) -> LanguageEngine:
    return _driven_by_lightning(torch_backend.transformers_engine(recipe_for([])))(model, saved, recipe_for)


def describe() -> dict[str, str]:
    return {"lightning": lightning.__version__, **torch_backend.describe()}

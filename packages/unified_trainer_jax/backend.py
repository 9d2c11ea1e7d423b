"""What the core calls."""

import flax
import jax

from unified_trainer.engine.port import Port
from unified_trainer.engine.recipe import Recipe
from unified_trainer.models import ModelConfig
from unified_trainer_jax.custom import custom_engine
from unified_trainer_jax.engine import JaxEngine
from unified_trainer_jax.language import JaxLanguageEngine


def build_engine(model: ModelConfig, recipe: Recipe) -> JaxLanguageEngine:
    return JaxLanguageEngine(model, recipe)


def build_custom(port: Port) -> JaxEngine:
    return custom_engine(port)


def describe() -> dict[str, str]:
    return {"jax": jax.__version__, "flax": flax.__version__, "device": jax.devices()[0].device_kind}


def describe_kernels() -> dict[str, str]:
    return {"WKV7": "the chunked form"}

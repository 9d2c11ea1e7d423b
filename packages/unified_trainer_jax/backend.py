"""Implements `BackendModule` for JAX: the functions that the core calls."""

from contextlib import AbstractContextManager, suppress
from pathlib import Path

import flax
import jax
from jax.experimental.compilation_cache import compilation_cache

from unified_trainer.engine.custom_model import CustomModel
from unified_trainer.engine.recipe import Recipe
from unified_trainer.models import ModelConfig
from unified_trainer.utils.dtypes import PRECISIONS
from unified_trainer.utils.platform import compile_cache_dir
from unified_trainer_jax.custom import custom_engine
from unified_trainer_jax.device import device_info as device_info
from unified_trainer_jax.device import peak_memory as peak_memory
from unified_trainer_jax.distributed import init_distributed as init_distributed
from unified_trainer_jax.engine import JaxEngine
from unified_trainer_jax.footprint import footprint as footprint
from unified_trainer_jax.kernels import decoder
from unified_trainer_jax.kernels.wkv7 import select_path
from unified_trainer_jax.language import JaxLanguageEngine
from unified_trainer_jax.self_check import only_cpu as only_cpu
from unified_trainer_jax.self_check import reset as reset
from unified_trainer_jax.self_check import wkv7_paths as wkv7_paths
from unified_trainer_jax.sharded import ShardedEngine

_CACHE_BYTES = 2**31


def build_engine(model: ModelConfig, recipe: Recipe) -> JaxLanguageEngine:
    _keep_compiled_programs()
    return (ShardedEngine if recipe.assignment.devices > 1 else JaxLanguageEngine)(model, recipe)


def build_custom(custom_model: CustomModel) -> JaxEngine:
    _keep_compiled_programs()
    return custom_engine(custom_model)


def profiler(folder: Path) -> AbstractContextManager[object]:
    return jax.profiler.trace(folder, create_perfetto_trace=True)


def _keep_compiled_programs() -> None:
    """Turn on JAX's persistent compilation cache, unless the user has one."""
    # Processes on GPUs tune their kernels together, so a hit in one cache would leave the others waiting.
    if jax.process_count() > 1 and jax.default_backend() == "gpu":
        return
    if jax.config.values["jax_compilation_cache_dir"] is None and (folder := compile_cache_dir("jax")):
        _remove_unfinished_programs(folder)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
        compilation_cache.reset_cache()  # JAX looks for it only once.


def _remove_unfinished_programs(folder: Path) -> None:
    """JAX writes a program in place, and then its time of use. After a kill in between, it keeps no more."""
    for program in folder.glob("*-cache"):
        if not program.with_name(program.name.removesuffix("cache") + "atime").exists():
            with suppress(OSError):
                program.unlink()


def describe() -> dict[str, str]:
    return {"jax": jax.__version__, "flax": flax.__version__, "device": jax.devices()[0].device_kind}


def describe_kernels() -> dict[str, str]:
    """Name the kernels in use. Those of WKV7 are for the official head size."""
    paths = {f"WKV7 in {name}": str(select_path(PRECISIONS[name], 64)) for name in ("fp32", "bf16")}
    return paths | ({"Decoders": decoder.describe()} if device_info().kind == "cpu" else {})

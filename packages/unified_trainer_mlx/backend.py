"""Implements `BackendModule` for MLX: the functions that the core calls."""

import functools
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.metadata import version
from pathlib import Path

from unified_trainer.engine.custom_model import CustomModel
from unified_trainer.engine.protocol import LanguageEngine
from unified_trainer.engine.recipe import Recipe
from unified_trainer.models import ModelConfig
from unified_trainer.utils.errors import InputError
from unified_trainer_mlx.runtime import prepare_mlx

log = logging.getLogger("unified_trainer.mlx")

_BLAS = prepare_mlx()

import mlx.core as mx  # noqa: E402

from unified_trainer_mlx.custom import MlxCustomEngine  # noqa: E402
from unified_trainer_mlx.device import device_info as device_info  # noqa: E402
from unified_trainer_mlx.device import peak_memory as peak_memory  # noqa: E402
from unified_trainer_mlx.distributed import init_distributed as init_distributed  # noqa: E402
from unified_trainer_mlx.footprint import footprint as footprint  # noqa: E402
from unified_trainer_mlx.kernels.wkv7 import select_path  # noqa: E402
from unified_trainer_mlx.language import MlxLanguageEngine  # noqa: E402
from unified_trainer_mlx.self_check import only_cpu as only_cpu  # noqa: E402
from unified_trainer_mlx.self_check import reset as reset  # noqa: E402
from unified_trainer_mlx.self_check import wkv7_paths as wkv7_paths  # noqa: E402


@functools.cache
def warn_of_slow_blas() -> None:
    if mx.default_device() == mx.cpu and _BLAS.advice:
        log.warning("MLX is using a very slow BLAS. %s", _BLAS.advice)


def build_engine(model: ModelConfig, recipe: Recipe) -> LanguageEngine:
    warn_of_slow_blas()
    if mx.default_device() == mx.cpu and recipe.precision != "fp32":
        log.warning(
            "MLX has no fast %s on a CPU: `training.precision: fp32` is far faster.", recipe.precision
        )
    return MlxLanguageEngine(model, recipe)


def build_custom(custom_model: CustomModel) -> MlxCustomEngine:
    warn_of_slow_blas()
    return MlxCustomEngine(custom_model)


def profiler(folder: Path) -> AbstractContextManager[object]:
    if not mx.metal.is_available():
        raise InputError("`training.profile` is set, but MLX has a profiler only on Metal. Remove it.")
    if os.environ.get("MTL_CAPTURE_ENABLED") != "1":
        raise InputError("`training.profile` is set, but Metal does not capture. Set MTL_CAPTURE_ENABLED=1.")
    return _capturing(folder / "trace.gputrace")


@contextmanager
def _capturing(path: Path) -> Iterator[None]:
    shutil.rmtree(path, ignore_errors=True)  # Metal overwrites none.
    mx.metal.start_capture(str(path))
    try:
        yield
    finally:
        mx.metal.stop_capture()


def describe() -> dict[str, str]:
    if mx.default_device() != mx.cpu:
        return {"mlx": version("mlx"), "device": str(mx.device_info().get("device_name", "gpu"))}
    blas = f"{_BLAS.name}, which is slow. {_BLAS.advice}" if _BLAS.advice else _BLAS.name
    fusion = "on" if shutil.which("g++") else "off, since `mx.compile` needs g++ for it on a CPU"
    return {"mlx": version("mlx"), "device": "cpu", "BLAS": blas, "fusion": fusion}


def describe_kernels() -> dict[str, str]:
    """Name the path of WKV7, for the official head size."""
    return {"WKV7 in fp32": str(select_path("float32", 64))}

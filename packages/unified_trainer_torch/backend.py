"""Implements `BackendModule` for torch: the functions that the core calls."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from unified_trainer.engine.custom_model import CustomModel
from unified_trainer.engine.protocol import LanguageEngine
from unified_trainer.engine.recipe import Recipe
from unified_trainer.model_io.transformers_model import transformers_plugin
from unified_trainer.models import ModelConfig
from unified_trainer.models.quantizer import QuantizationConfig
from unified_trainer_torch.cpu_matmul import describe_cpu_matmul
from unified_trainer_torch.custom import TorchCustomEngine
from unified_trainer_torch.device import DTYPES, best_device
from unified_trainer_torch.device import device_info as device_info
from unified_trainer_torch.device import only_cpu as only_cpu
from unified_trainer_torch.device import peak_memory as peak_memory
from unified_trainer_torch.distributed import init_distributed as init_distributed
from unified_trainer_torch.footprint import footprint as footprint
from unified_trainer_torch.kernels import narrow_product
from unified_trainer_torch.kernels.native import describe_decoder_kernels
from unified_trainer_torch.kernels.unpack_operator import choose
from unified_trainer_torch.kernels.unpack_paths import packing_of
from unified_trainer_torch.kernels.wkv7_operator import select_path
from unified_trainer_torch.language import TorchLanguageEngine
from unified_trainer_torch.self_check import reset as reset
from unified_trainer_torch.self_check import wkv7_paths as wkv7_paths


def build_engine(model: ModelConfig, recipe: Recipe) -> TorchLanguageEngine:
    return language_engine(recipe)(model, recipe)


def language_engine(recipe: Recipe) -> type[TorchLanguageEngine]:
    """Return the class of the engine. FSDP2 takes a second to import."""
    if not recipe.assignment.sharded:
        return TorchLanguageEngine
    from unified_trainer_torch.sharded import ShardedEngine

    return ShardedEngine


def build_custom(custom_model: CustomModel) -> TorchCustomEngine:
    return TorchCustomEngine(custom_model)


def build_transformers(model: Any, saved: Any, recipe_for: Any) -> LanguageEngine:
    return transformers_engine(recipe_for([]))(model, saved, recipe_for)


def transformers_engine(recipe: Recipe) -> Any:
    """Return the class of the engine. Transformers takes seconds to import, and is an extra."""
    transformers_plugin()
    if recipe.assignment.sharded:
        from unified_trainer_torch.transformers_model.sharded import ShardedTransformersEngine

        return ShardedTransformersEngine
    from unified_trainer_torch.transformers_model.engine import TransformersEngine

    return TransformersEngine


@contextmanager
def profiler(folder: Path) -> Iterator[None]:
    recorder = torch.profiler.profile(record_shapes=True)
    try:
        with recorder:
            yield
    finally:
        recorder.export_chrome_trace(str(folder / "trace.json"))
        by = "self_device_time_total" if best_device().type == "cuda" else "self_cpu_time_total"
        (folder / "operators.txt").write_text(recorder.key_averages().table(by, 40), encoding="utf-8")


def describe() -> dict[str, str]:
    device = best_device()
    facts = {"torch": str(torch.__version__), "device": device.type}
    if device.type == "cuda":
        facts["device"] = torch.cuda.get_device_name(device)
    if device.type == "cpu":
        facts |= {"threads": str(torch.get_num_threads()), "fp32 products": describe_cpu_matmul()}
    return facts


def describe_kernels() -> dict[str, str]:
    """Name the kernels in use. Those of WKV7 are for the official head size, and unpacking is for 4 bits."""
    paths = {
        f"WKV7 in {name}": str(select_path(best_device(), DTYPES[name], 64)) for name in ("fp32", "bf16")
    }
    packing = packing_of(QuantizationConfig().format_for("bfloat16"))
    paths["Unpacking"] = str(choose(best_device(), packing))
    if best_device().type in narrow_product.DEVICES:
        paths["Packed products"] = str(narrow_product.choose(best_device(), torch.float32, packing))
    return paths | ({"Decoders": describe_decoder_kernels()} if best_device().type == "cpu" else {})

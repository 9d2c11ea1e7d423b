"""What the core calls."""

import torch

from unified_trainer.engine.port import Port
from unified_trainer.engine.recipe import Recipe
from unified_trainer.models import ModelConfig
from unified_trainer_torch.cpu_matmul import describe_cpu_matmul
from unified_trainer_torch.custom import TorchCustomEngine
from unified_trainer_torch.device import DTYPES, best_device
from unified_trainer_torch.language import TorchLanguageEngine
from unified_trainer_torch.rwkv.paths import choose


def build_engine(model: ModelConfig, recipe: Recipe) -> TorchLanguageEngine:
    return TorchLanguageEngine(model, recipe)


def build_custom(port: Port) -> TorchCustomEngine:
    return TorchCustomEngine(port)


def describe() -> dict[str, str]:
    device = best_device()
    facts = {"torch": str(torch.__version__), "device": device.type}
    if device.type == "cuda":
        facts["device"] = torch.cuda.get_device_name(device)
    if device.type == "cpu":
        facts |= {"threads": str(torch.get_num_threads()), "fp32 products": describe_cpu_matmul()}
    return facts


def describe_kernels() -> dict[str, str]:
    """For the official head size."""
    return {f"WKV7 in {name}": str(choose(best_device(), DTYPES[name], 64)) for name in ("fp32", "bf16")}

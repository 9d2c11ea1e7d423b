"""The device on which MLX computes."""

import mlx.core as mx

from unified_trainer.engine.device import DeviceInfo


def on_cpu() -> bool:
    return mx.default_device() == mx.cpu


def device_info() -> DeviceInfo:
    if mx.default_device() == mx.cpu:
        return DeviceInfo()
    facts = mx.device_info()
    if mx.metal.is_available():
        return DeviceInfo("metal", int(facts["max_recommended_working_set_size"]), has_bf16=True)
    return DeviceInfo("cuda", int(facts["total_memory"]), int(facts["compute_capability_major"]) >= 8)


def peak_memory() -> int | None:
    return None if mx.default_device() == mx.cpu else mx.get_peak_memory()

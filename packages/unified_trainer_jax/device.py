"""The device on which JAX computes."""

import jax

from unified_trainer.engine.device import DeviceInfo


def _device() -> jax.Device:
    chosen = jax.config.values["jax_default_device"]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def compute_capability() -> float:
    """Return the compute capability of a CUDA device, such as 8.0 for an A100."""
    return float(_device().compute_capability)


def device_info() -> DeviceInfo:
    device = _device()
    if device.platform == "cpu":
        return DeviceInfo()
    memory = (device.memory_stats() or {}).get("bytes_limit")
    if "cuda" in device.client.platform_version.lower():
        return DeviceInfo("cuda", memory, compute_capability() >= 8)
    return DeviceInfo(device.platform, memory, has_bf16=True)


def peak_memory() -> int | None:
    return (_device().memory_stats() or {}).get("peak_bytes_in_use")

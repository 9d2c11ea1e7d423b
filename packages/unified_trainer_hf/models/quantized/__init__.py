"""Reads quantized folders into the core's packed format, without rounding. Each scheme has a file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unified_trainer.utils.errors import InputError
from unified_trainer_hf.models.files import quantized_error
from unified_trainer_hf.models.quantized.compressed import Compressed
from unified_trainer_hf.models.quantized.fp8 import Fp8
from unified_trainer_hf.models.quantized.matrix import Scheme
from unified_trainer_hf.models.quantized.mlx import Mlx
from unified_trainer_hf.models.quantized.mxfp4 import Mxfp4
from unified_trainer_hf.models.quantized.nf4 import Nf4

_KEYS = ("quantization", "quantization_config", "compression_config")
"""The keys of `config.json` that give the scheme. mlx-lm writes the first two, and follows the first."""
_SCHEMES: dict[str, type[Scheme]] = {
    "bitsandbytes": Nf4,
    "mxfp4": Mxfp4,
    "fp8": Fp8,
    "compressed-tensors": Compressed,
}


def scheme_of(settings: Mapping[str, Any], path: Path) -> Scheme | None:
    """Return the scheme that a `config.json` gives, or None for a dense model. Others are refused."""
    parts = [settings, *([text] if isinstance(text := settings.get("text_config"), dict) else [])]
    key, own = next(((key, part[key]) for part in parts for key in _KEYS if part.get(key)), ("", None))
    if own is None:
        return None
    if not isinstance(own, dict):
        raise InputError(f"{path / 'config.json'} has no usable `{key}`. Correct it, or fetch it again.")
    if settings.get("quantize_activations"):
        raise quantized_error(path, "MLX's `quantize_activations`")
    if method := own.get("quant_method") or ("load_in_4bit" in own and "bitsandbytes"):
        if str(method) not in _SCHEMES:
            raise quantized_error(path, f"`{method!s:.40}`")
        return _SCHEMES[method](own, path)
    if "bits" not in own:
        raise quantized_error(path, f"its `{key}` names no `quant_method`")
    return Mlx(own, path)


def without_scheme(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `config.json` of the same model with dense weights."""
    return {
        key: without_scheme(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in settings.items()
        if key not in _KEYS
    }

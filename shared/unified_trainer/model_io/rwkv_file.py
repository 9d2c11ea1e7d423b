"""RWKV-7 weights in one file: the official flat state dict, as `.pth` or as safetensors."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
from safetensors import SafetensorError, safe_open

from unified_trainer.checkpoint.folder import save_tensors
from unified_trainer.engine.layout import TensorSpec
from unified_trainer.engine.protocol import Array
from unified_trainer.model_io.export import Export, Exporter
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.models import RWKV7Config
from unified_trainer.plugins.optional import Plugin
from unified_trainer.utils.dtypes import numpy_dtype
from unified_trainer.utils.errors import InputError

FILE_VERSION = 1
SUFFIXES = (".pth", ".safetensors")
_METADATA = "unified_trainer"
_SETTINGS = ("norm_eps", "group_norm_eps")
"""The settings that do not follow from tensor shapes. Only a safetensors file stores them."""


class PthPlugin(Protocol):
    """Reads and writes a flat state dict in torch's file format."""

    def read(self, path: Path) -> dict[str, Array]: ...

    def write(self, path: Path, tensors: Mapping[str, Array]) -> None: ...


PTH_FILES = Plugin[PthPlugin]("pth", extra="torch")


class RWKVFile(SavedModel):
    def __init__(self, path: Path, config: RWKV7Config, read: Callable[[str], Array]) -> None:
        self.path, self._config, self._read = path, config, read

    @property
    def config(self) -> RWKV7Config:
        return self._config

    @classmethod
    def open(cls, path: Path) -> "RWKVFile":
        """Open a file, whose content and not its name decides the format."""
        try:
            with path.open("rb") as file:
                head = file.read(9)
            if head[8:] == b"{":
                return cls._open_safetensors(path)
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None
        if head.startswith(b"version h"):
            raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        if not head.startswith((b"PK", b"\x80")):
            raise InputError(f"{path} is no model. Name a run, a checkpoint, or a .pth or .safetensors file.")
        tensors = PTH_FILES.load(f"Reading {path}").read(path)
        return cls(
            path, _config(path, {name: x.shape for name, x in tensors.items()}, {}), tensors.__getitem__
        )

    @classmethod
    def _open_safetensors(cls, path: Path) -> "RWKVFile":
        try:
            file = safe_open(path, "numpy")
            parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
            settings = dict(json.loads((file.metadata() or {}).get(_METADATA, "{}")))
        except (SafetensorError, ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged or cut short: {error}. Fetch or export it again.") from None
        if settings.pop("version", FILE_VERSION) != FILE_VERSION:
            raise InputError(f"{path} was written by a later release. Upgrade unified-trainer.")
        config = _config(path, {name: tuple(part.get_shape()) for name, part in parts.items()}, settings)
        for name, part in parts.items():
            if part.get_dtype() not in ("F64", "F32", "F16", "BF16"):
                raise InputError(f"{path}: {name} is {part.get_dtype()}. Name a file that is not quantised.")
            numpy_dtype("bfloat16" if part.get_dtype() == "BF16" else "float32")
        return cls(path, config, file.get_tensor)

    def stored_specs(self) -> dict[str, TensorSpec]:
        return {
            parameter.name: TensorSpec(parameter.shape, "float32") for parameter in self.config.parameters()
        }

    def _read_tensors(self) -> Iterator[tuple[str, Array]]:
        for parameter in self.config.parameters():
            yield parameter.name, self._read(parameter.name).astype(np.float32).reshape(parameter.shape)


def _config(path: Path, shapes: Mapping[str, tuple[int, ...]], settings: dict[str, Any]) -> RWKV7Config:
    def size(name: str, axis: int) -> int:
        if len(shapes.get(name, ())) != 2:
            raise InputError(
                f"{path} is not an RWKV-7 model with the official names: it has no matrix {name}."
            )
        return shapes[name][axis]

    layers = len({match[1] for name in shapes if (match := re.match(r"blocks\.(\d+)\.", name))})
    sizes = {
        "head_size": size("blocks.0.att.r_k", 1),
        "vocab_size": size("emb.weight", 0),
        "width": size("emb.weight", 1),
        "ffn_width": size("blocks.0.ffn.key.weight", 0),
        "decay_low_rank": size("blocks.0.att.w1", 1),
        "a_low_rank": size("blocks.0.att.a1", 1),
        "v_low_rank": size("blocks.1.att.v1", 1) if layers > 1 else None,
        "g_low_rank": size("blocks.0.att.g1", 1),
    }
    try:
        config = RWKV7Config.model_validate({**settings, **sizes, "layers": layers})
    except ValueError:
        raise InputError(f"{path} has sizes or settings that no RWKV-7 has: {settings | sizes}.") from None
    expected = {parameter.name: parameter.shape for parameter in config.parameters()}
    for name, shape in expected.items():
        if name not in shapes or [n for n in shapes[name] if n != 1] != [n for n in shape if n != 1]:
            found = f"is {list(shapes[name])}" if name in shapes else "is missing"
            raise InputError(f"{path}: {name} {found}, but the other tensors need it as {list(shape)}.")
    if unknown := sorted(shapes.keys() - expected.keys() - config.unused_shapes().keys()):
        raise InputError(
            f"{path} has {unknown[0]}, which plain RWKV-7 lacks. This version reads no variants."
        )
    return config


def check_writable(path: Path, config: RWKV7Config, field: str) -> None:
    if path.suffix not in SUFFIXES:
        raise InputError(f"{field} is {path}. Give it a name that ends in {' or '.join(SUFFIXES)}.")
    for name in _SETTINGS:
        if path.suffix == ".pth" and getattr(config, name) != RWKV7Config.model_fields[name].default:
            raise InputError(
                f"The model's {name} is not the official one, which a .pth file cannot say and other tools "
                f"would ignore. Give {field} a name that ends in .safetensors."
            )


def write_rwkv_file(path: Path, suffix: str, config: RWKV7Config, weights: Mapping[str, Array]) -> None:
    """Write the weights, with the first layer's unused tensors as zeros for tools that load strictly."""
    dtype = weights["emb.weight"].dtype
    tensors = {**weights, **{name: np.zeros(shape, dtype) for name, shape in config.unused_shapes().items()}}
    if suffix == ".pth":
        PTH_FILES.load("Writing a .pth file").write(path, tensors)
    else:
        settings = {"version": FILE_VERSION, **config.model_dump(include=set(_SETTINGS))}
        save_tensors(path, tensors, {_METADATA: json.dumps(settings)})


def rwkv_exporter(job: Export) -> Exporter:
    """Refuse a file name that cannot hold the model, or return the function that writes it."""
    config = cast(RWKV7Config, job.saved.config)
    check_writable(job.out, config, "OUT")
    weights = job.converted(job.saved.weights(ema=job.ema))
    return lambda file, job: write_rwkv_file(file, job.out.suffix, config, dict(weights))

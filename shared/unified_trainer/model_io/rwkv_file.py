"""RWKV-7 weights in one file: the official flat state dict, as `.pth` or as safetensors."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from unified_trainer.engine.layout import TensorSpec
from unified_trainer.engine.protocol import Array
from unified_trainer.model_io.export import Export, Exporter
from unified_trainer.model_io.saved_model import SavedModel, fingerprint_of
from unified_trainer.model_io.tensor_file import SUFFIXES, TensorFile, write_tensor_file
from unified_trainer.models import RWKV7Config
from unified_trainer.utils.dtypes import numpy_dtype
from unified_trainer.utils.errors import InputError

log = logging.getLogger(__name__)

_SETTINGS = ("norm_eps", "group_norm_eps")
"""The settings that do not follow from tensor shapes. Only a safetensors file stores them."""


class RWKVFile(SavedModel):
    def __init__(self, file: TensorFile) -> None:
        self.path, self._file = file.path, file
        self._config = _config(file.path, {name: x.shape for name, x in file.specs.items()}, file.settings)
        self._specs = {
            one.name: TensorSpec(one.shape, file.specs[one.name].dtype.replace("float64", "float32"))
            for one in self._config.parameters()
        }

    @property
    def config(self) -> RWKV7Config:
        return self._config

    @classmethod
    def open(cls, path: Path) -> "RWKVFile":
        return cls(TensorFile.open(path))

    def stored_specs(self) -> dict[str, TensorSpec]:
        return dict(self._specs)

    def stored_tensor(self, name: str) -> Array:
        spec = self._specs[name]
        return self._file.read(name).astype(numpy_dtype(spec.dtype)).reshape(spec.shape)

    def tensor_readers(self) -> Iterator[tuple[str, Callable[[], Array]]]:
        return ((name, partial(self.stored_tensor, name)) for name in self._specs)

    def _read_tensors(self) -> Iterator[tuple[str, Array]]:
        return ((name, self.stored_tensor(name)) for name in self._specs)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of its values in fp32, so that a wider copy of the file is the same model."""
        return fingerprint_of((name, x.astype(np.float32, copy=False)) for name, x in self._read_tensors())


def _config(path: Path, shapes: Mapping[str, tuple[int, ...]], settings: Mapping[str, Any]) -> RWKV7Config:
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
    fields, has_states = {**settings, **sizes}, any(name.endswith(".att.time_state") for name in shapes)
    try:
        config = RWKV7Config.model_validate({**fields, "layers": layers, "initial_state": has_states})
    except ValueError:
        raise InputError(f"{path} has sizes or settings that no RWKV-7 has: {fields}.") from None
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
    write_tensor_file(path, suffix, tensors, config.model_dump(include=set(_SETTINGS)))


def rwkv_exporter(job: Export) -> Exporter:
    """Refuse a file name that cannot hold the model, or return the function that writes it."""
    config = cast(RWKV7Config, job.saved.config)
    check_writable(job.out, config, "OUT")
    if job.adapter_only:
        states = job.converted(job.saved.stored_tensors(ema=job.ema))
        return lambda file, job: write_tensor_file(file, job.out.suffix, dict(states))
    if config.initial_state:
        alone = " `--adapter` writes it alone." if config.state_tuning and not config.lora else ""
        log.warning(
            "The `rwkv` package ignores the tuned state in a model's file unless you pass it.%s", alone
        )
    weights = job.converted(job.saved.weights(ema=job.ema))
    return lambda file, job: write_rwkv_file(file, job.out.suffix, config, dict(weights))

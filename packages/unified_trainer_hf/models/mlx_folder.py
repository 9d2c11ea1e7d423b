"""Tells whether mlx-lm reads an adapter's base as it was trained, and else writes a copy that it does."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from unified_trainer.data.chats.replies import stop_ids
from unified_trainer.engine.protocol import Array
from unified_trainer.model_io.export import Export
from unified_trainer.model_io.frozen_base import FrozenBase
from unified_trainer.model_io.saved_model import GENERATION_CONFIG, PackedTensors, SavedModel, Tensors
from unified_trainer.models.family import DecoderConfig
from unified_trainer.models.packed import Packed, dense
from unified_trainer.models.source_files import write_files
from unified_trainer.utils.dtypes import numpy_dtype
from unified_trainer_hf.export import published_names, write_shards
from unified_trainer_hf.export_files import adapter_files, model_files
from unified_trainer_hf.json_files import as_json, read_json
from unified_trainer_hf.models.exported_base import common_obstacle
from unified_trainer_hf.models.mlx_names import MlxNames
from unified_trainer_hf.models.pretrained import BuiltInModel
from unified_trainer_hf.models.quantized import without_scheme
from unified_trainer_hf.models.quantized.mlx import GROUP_SIZES
from unified_trainer_hf.models.quantized.mxfp4 import MXFP4, Mxfp4
from unified_trainer_hf.models.settings import is_wrapped, update_settings, wrapped_if_needed
from unified_trainer_hf.models.tensor_names import StoredParts
from unified_trainer_hf.tokenizer_files import read_templates

_READ_ROPE_PARAMETERS = ("qwen3_5", "gemma4")
"""The families for which mlx-lm does not need the older keys of RoPE."""


def mlx_obstacle(saved: SavedModel, model: DecoderConfig) -> str | None:
    """Return how an adapter's base would differ in mlx-lm from the one in training, if it would."""
    base = saved.base
    assert base is not None
    if obstacle := common_obstacle(saved.config, base, "mlx-lm"):
        return obstacle
    assert isinstance(base, BuiltInModel)
    if FrozenBase(base, saved.config).is_narrowed:
        return f"The adapter was trained on {base.path} rounded to {model.frozen_dtype}, which it is not."
    if model.add_tokens or is_reshaped(model, base):
        return f"The adapter has tokens or a head that {base.path} lacks."
    if problem := _unreadable(base):
        return f"mlx-lm does not read the adapter's base, {base.path}, as it is: {problem}."
    if _chat_settings(saved) != _chat_settings(base):
        return f"mlx-lm takes the chat template and the stop tokens from {base.path}, which has other ones."
    return None


def is_reshaped(model: DecoderConfig, base: SavedModel) -> bool:
    assert isinstance(base.config, DecoderConfig)
    return base.config.outline().parameters != model.outline().parameters


def _unreadable(base: BuiltInModel) -> str | None:
    model, settings = base.config, without_scheme(base.settings)
    assert isinstance(model, DecoderConfig)
    if not base.is_of_mlx:
        if base.scheme and not isinstance(base.scheme, Mxfp4):
            return f"it is in {base.scheme.name}"
        names = published_names(model, is_wrapped=base.is_wrapped)
        if base.names.stored != names.stored or (model.hf_type == "gpt_oss" and not base.scheme):
            return "its tensors have other names or layouts than that library knows"
    complete = wrapped_if_needed(update_settings(settings, model), model)
    spare = ("rope_theta", "rope_scaling") if model.hf_type.startswith(_READ_ROPE_PARAMETERS) else ()
    parts = [(settings, complete)]
    if base.is_wrapped:
        parts.append((settings["text_config"], complete["text_config"]))
    for given, needed in parts:
        for key, value in needed.items():
            if key not in (*spare, "text_config") and given.get(key) != value:
                return f"its config.json does not have `{key}`: {value!r}"
    return None


def _chat_settings(saved: SavedModel) -> tuple[dict[str, str], set[int]]:
    files = adapter_files(saved)
    return dict(read_templates(files)), set(stop_ids(files.get(GENERATION_CONFIG, b"{}").decode()))


def write_mlx_base(folder: Path, job: Export, model: DecoderConfig) -> None:
    """Write the frozen weights of an adapter's run, with its tokenizer, as mlx-lm saves a model."""
    base = job.saved.base
    assert base is not None
    files = model_files(job.saved, job.dtype)
    settings = read_json(files, "config.json")
    settings.pop("vision_config", None)
    names, layers = MlxNames.of(model, is_wrapped=is_wrapped(settings)), dict[str, dict[str, Any]]()

    def tensors() -> Tensors:
        for name, tensor in _fitted(FrozenBase(base, job.saved.config), model):
            place = names.stored[name]
            if isinstance(tensor, Packed) and (found := _in_mlx_format(tensor)):
                layers.update((part.removesuffix(".weight"), found[0]) for part in place.names)
                yield from _quantized_parts(place, found[1])
            else:
                tensor = dense(tensor).astype(np.float32) if place.plus_one else dense(tensor)
                for part, value in place.parts(tensor):
                    converted = dict(job.converted(iter([(part, value)])))[part]
                    yield part, converted if converted.nbytes <= value.nbytes else value  # Never widened

    write_shards(folder, tensors(), format="mlx")
    if kinds := list(layers.values()):
        usual = max(kinds, key=kinds.count)
        quantization = usual | {layer: own for layer, own in layers.items() if own != usual}
        settings |= {"quantization": quantization, "quantization_config": quantization}
    write_files(folder, files | {"config.json": as_json(settings)})


def _fitted(frozen: FrozenBase, model: DecoderConfig) -> PackedTensors:
    """Yield the base's tensors with the model's vocabulary and head. A table that grows is decoded."""
    outline, stored = model.outline(), frozen.saved.stored_specs()
    for name, tensor in frozen.packed_tensors():
        if isinstance(tensor, Packed) and tensor.shape == outline.parameters[name].shape:
            yield name, tensor
        else:
            yield from outline.fitted([(name, dense(tensor))], stored)


def _in_mlx_format(matrix: Packed) -> tuple[dict[str, Any], dict[str, Array]] | None:
    """Return MLX's settings and tensors for the same codes, or None if it has no such format."""
    format, (stream, scales, biases) = matrix.format, matrix.parts()
    tensors = {"weight": np.ascontiguousarray(stream).view(np.uint32)}
    if format.table is None and (group := math.gcd(format.group_size, GROUP_SIZES[-1])) in GROUP_SIZES:
        for name, factors in (("scales", scales), ("biases", biases)):
            tensors[name] = np.repeat(factors, format.group_size // group, axis=-1)
        return {"group_size": group, "bits": format.bits, "mode": "affine"}, tensors
    if (format.table, format.group_size) == (MXFP4.table, MXFP4.group_size):
        exponents = scales.astype(np.float32).astype(numpy_dtype("float8_e8m0fnu"))
        if np.array_equal(exponents.astype(np.float32), scales.astype(np.float32)):
            tensors["scales"] = exponents.view(np.uint8)
            return {"group_size": format.group_size, "bits": format.bits, "mode": "mxfp4"}, tensors
    return None


def _quantized_parts(place: StoredParts, tensors: dict[str, Array]) -> Iterator[tuple[str, Array]]:
    for leaf, tensor in tensors.items():
        yield from ((name.removesuffix("weight") + leaf, part) for name, part in place.parts(tensor))

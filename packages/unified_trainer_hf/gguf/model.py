"""A GGUF file as a saved model."""

import json
import logging
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import cast

import numpy as np
from pydantic import ValidationError

from unified_trainer.engine.layout import Shape, TensorSpec
from unified_trainer.engine.protocol import Array
from unified_trainer.model_io.loading import LoadOptions
from unified_trainer.model_io.restore import check_fit
from unified_trainer.model_io.saved_model import GENERATION_CONFIG, PackedTensors, SavedModel
from unified_trainer.models import ModelConfig
from unified_trainer.models.family import DecoderConfig
from unified_trainer.models.outline import block_of
from unified_trainer.models.packed import Packed, PackedFormat, dense
from unified_trainer.utils.errors import InputError, prefix_errors
from unified_trainer_hf.gguf.architecture import Architecture
from unified_trainer_hf.gguf.container import GgufFile
from unified_trainer_hf.gguf.families import ARCHITECTURES
from unified_trainer_hf.gguf.placement import Placement
from unified_trainer_hf.gguf.settings import Settings, not_computed
from unified_trainer_hf.gguf.tokenizer_reading import tokenizer_files
from unified_trainer_hf.hub import fetch_gguf
from unified_trainer_hf.json_files import as_json

log = logging.getLogger("unified_trainer.hf")


def open_gguf(path: Path, options: LoadOptions) -> "GgufModel":
    """Open a file on this machine, or one on the Hub that is named as `owner/repo/file.gguf`."""
    if options.in_transformers:
        raise InputError(
            f"{path} is a GGUF file, which only the built-in models read. Remove `model.type`, or write it "
            "in Transformers' format with `unified-trainer export`."
        )
    file, commit = (path, None) if path.exists() else fetch_gguf(path, options.revision)
    return GgufModel(path, GgufFile.open(file), commit)


class GgufModel(SavedModel):
    """It computes what llama.cpp does with the file, where that differs from the model it was made from."""

    def __init__(self, path: Path, file: GgufFile, commit: str | None) -> None:
        self.path, self.file, self.commit = path, file, commit
        self.tokenizer = file.path.as_posix() if "tokenizer.ggml.tokens" in file.metadata else None
        self.hub_name = "/".join(path.parts[:2]) if commit else None
        self._architecture = _architecture_of(file)
        settings = Settings(file, self._architecture.name)
        self._decoder = _read_config(self._architecture, settings)
        self._placements = self._architecture.placements(self._decoder, file.tensors)
        self._check_tensors(settings.size("block_count"))

    @property
    def config(self) -> ModelConfig:
        return cast(ModelConfig, self._decoder)

    def _check_tensors(self, blocks: int) -> None:
        expected = {name: _spec(one.shape) for one in self._placements.values() for name in one.names}
        further = range(self._decoder.layers, blocks)  # They only predict further tokens.
        found = {
            name: _spec(tensor.shape)
            for name, tensor in self.file.tensors.items()
            if not self._architecture.is_unused(self._decoder, name)
            and not ((block := block_of(name)) and block[1] in further)
        }
        fix = "Fetch it again, or name the model that it was made from, in Transformers' format."
        check_fit(expected, found, self.path, f"the built-in `{self._decoder.type}` of its metadata", fix=fix)

    def stored_specs(self) -> dict[str, TensorSpec]:
        return {name: TensorSpec(x.parameter.shape, self._dtype(x)) for name, x in self._placements.items()}

    def _dtype(self, placement: Placement) -> str:
        dtypes = {self.file.tensors[name].dtype for name in placement.names}
        return dtypes.pop() if len(dtypes) == 1 and not placement.values else "float32"

    def packed_formats(self) -> dict[str, PackedFormat]:
        return dict(self._formats)

    @cached_property
    def _formats(self) -> dict[str, PackedFormat]:
        formats, decoded = {}, []
        for name, placement in self._placements.items():
            first, *others = {self.file.tensors[part].format for part in placement.names}
            if first and not others and placement.keeps(first):
                formats[name] = first
            elif first or others:
                decoded.append(name)
        if decoded:
            message = "%s: %d matrices, such as `%s`, cannot stay packed in our layout, and are kept in fp32."
            log.info(message, self.path, len(decoded), decoded[0])
        return formats

    def _read_tensors(self) -> PackedTensors:
        return ((name, self._read(name)) for name in self._placements)

    def stored_tensor(self, name: str) -> Array:
        return dense(self._read(name))

    def tensor_readers(self) -> Iterator[tuple[str, Callable[[], Array]]]:
        return ((name, partial(self.stored_tensor, name)) for name in self._placements)

    def _read(self, name: str) -> Array | Packed:
        placement = self._placements[name]
        parts = [self.file.tensors[part].read() for part in placement.names]
        if name in self._formats:
            return placement.joined_packed(cast(list[Packed], parts))
        with np.errstate(invalid="ignore", divide="ignore"):
            arrays = [dense(part) for part in parts]
            if len({array.dtype for array in arrays}) > 1:
                arrays = [array.astype(np.float32) for array in arrays]
            tensor = placement.joined(arrays)
            if not np.isfinite(tensor).all():
                raise InputError(f"{self.path} is damaged: `{name}` is not finite. Fetch it again.")
        return tensor

    @cached_property
    def _tokenizer_files(self) -> dict[str, bytes]:
        with prefix_errors(str(self.path)):
            return tokenizer_files(self.file.metadata)

    def texts(self) -> dict[str, str]:
        return {
            name: text.decode() for name, text in self._tokenizer_files.items() if name == GENERATION_CONFIG
        }

    def source_files(self) -> dict[str, bytes]:
        """Return the files that Transformers would have for it. Ids that it lacks are null, not defaults."""
        generation = json.loads(self.texts().get(GENERATION_CONFIG, "{}"))
        ids = {key: generation.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
        return self._tokenizer_files | {"config.json": as_json(self._decoder.to_hf() | ids)}


def _architecture_of(file: GgufFile) -> Architecture:
    kind, name = file.metadata.get("general.type", "model"), file.metadata.get("general.architecture")
    if kind == "adapter":
        raise InputError(f"{file.path} is an adapter for llama.cpp, not a model. Name its run, or its base.")
    if kind in ("mmproj", "clip-vision", "projector") or name == "clip":
        raise InputError(
            f"{file.path} only encodes images or sound. Name the language model's file beside it."
        )
    if kind != "model" or not isinstance(name, str):
        raise InputError(f"{file.path} is a GGUF file, but holds no model. Name one that does.")
    if name not in ARCHITECTURES:
        raise InputError(
            f"{file.path} has the architecture {name[:40]!r}, and only {', '.join(ARCHITECTURES)} are read. "
            "Name the model that it was made from, in Transformers' format."
        )
    return ARCHITECTURES[name]


def _read_config(architecture: Architecture, settings: Settings) -> DecoderConfig:
    try:
        fields = architecture.read(settings)
        settings.check_all_read(architecture.harmless)
        model = architecture.family.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        field = first["loc"][0] if first["loc"] else first["ctx"]["field"]
        raise not_computed(
            settings.file, f"an unusable `model.{field}` ({first['msg'].rstrip('.')})"
        ) from None
    architecture.check_read(model, settings)
    return model


def _spec(shape: Shape) -> TensorSpec:
    """Leave out the axes of size 1 in front, as llama.cpp does when it writes a file."""
    return _spec(shape[1:]) if len(shape) > 1 and shape[0] == 1 else TensorSpec(shape, "")

"""A complete model, as `save_pretrained` writes it."""

import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from unified_trainer.engine.layout import Shape, TensorSpec
from unified_trainer.engine.protocol import Array
from unified_trainer.model_io.loading import LoadOptions
from unified_trainer.model_io.restore import check_fit
from unified_trainer.model_io.saved_model import (
    GENERATION_CONFIG,
    PackedTensors,
    SavedModel,
    Tensors,
    fingerprint_of,
)
from unified_trainer.model_io.transformers_model import transformers_plugin
from unified_trainer.models import ModelConfig, TransformersConfig
from unified_trainer.models.family import DecoderConfig
from unified_trainer.models.packed import Packed, PackedFormat, dense
from unified_trainer.models.specs import Attention
from unified_trainer.utils.dtypes import PRECISIONS
from unified_trainer.utils.errors import InputError, quoted
from unified_trainer_hf.json_files import as_json
from unified_trainer_hf.models.files import ModelFiles, StoredTensor, quantized_error
from unified_trainer_hf.models.mlx_names import MlxNames
from unified_trainer_hf.models.quantized import scheme_of, without_scheme
from unified_trainer_hf.models.quantized.matrix import QuantizedMatrix, Source
from unified_trainer_hf.models.quantized.mlx import Mlx
from unified_trainer_hf.models.settings import (
    decoder_config_of,
    is_wrapped,
    text_model_alone,
    unsupported_setting,
)
from unified_trainer_hf.models.tensor_names import HEAD, TensorNames

log = logging.getLogger("unified_trainer.hf")

_DERIVED = re.compile(r"\.attn\.(masked_)?bias$|\.inv_freq$")
"""Masks and frequencies, which older versions stored."""
_MOST_UNCHECKED = 1000
"""The most blocks or experts that a `config.json` may claim before the tensors are counted."""
_MULTI_TOKEN = re.compile(r"(^|\.)mtp[._]")
_KEYS_OR_VALUES = re.compile(r"\.layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.")


def open_pretrained(files: ModelFiles, options: LoadOptions) -> "PretrainedModel":
    settings = files.json("config.json")
    text = settings["text_config"] if isinstance(settings.get("text_config"), dict) else settings
    if isinstance(blocks := text.get("num_hidden_layers", text.get("n_layer")), int):
        _check_claim(files, blocks, "blocks")
    if (scheme := scheme_of(settings, files.path)) and (unsupported := unsupported_setting(settings)):
        raise InputError(
            f"{files.path} is quantized ({scheme.name}), which only the built-in models read, and they do "
            f"not implement its {unsupported}. Name the model in bf16, fp16 or fp32."
        )
    if options.in_transformers is None and (unsupported := unsupported_setting(settings)):
        log.info("%s is no built-in model (%s), so Transformers builds it.", files.path, unsupported)
    elif not options.in_transformers:
        if settings.get("attention_dropout") and not unsupported_setting(settings):
            log.info(
                "The `attention_dropout` of %s is not taken over. A run has `model.dropout`.", files.path
            )
        return BuiltInModel(files, settings)
    return TransformersModel(files, settings, options.trust_code)


def _check_claim(files: ModelFiles, count: int, what: str) -> None:
    """Refuse a number that the files cannot have, before anything is made for each."""
    if count > _MOST_UNCHECKED and count > (tensors := len(files.tensors("model"))):
        raise InputError(
            f"{files.path / 'config.json'} claims {count:,} {what}, but the model has only {tensors:,} "
            "tensors. Correct it, or fetch it again."
        )


class PretrainedModel(SavedModel):
    def __init__(self, files: ModelFiles, settings: dict[str, Any]) -> None:
        self._files, self.settings, self.scheme = files, settings, scheme_of(settings, files.path)
        self.path, self.commit, self.tokenizer = files.path, files.commit, files.tokenizer
        name = files.path.as_posix() if files.commit else settings.get("base_model")
        self.hub_name = name if name and isinstance(name, str) else None

    @property
    def own_folder(self) -> Path:
        return self._files.folder

    @property
    def expected_dtype(self) -> str:
        if not self.commit:
            return self.stored_in
        named = self.settings.get("dtype") or self.settings.get("torch_dtype")
        return next((short for short, name in PRECISIONS.items() if name == named), "fp32")

    def texts(self) -> dict[str, str]:
        keys = (key for key in self.settings if re.fullmatch("(bos|eos|pad)_token_id", key))
        ids = {key: self.settings[key] for key in keys if self.settings[key] is not None}
        generation = self._files.json(GENERATION_CONFIG) if self._files.has(GENERATION_CONFIG) else {}
        return {GENERATION_CONFIG: json.dumps(ids | generation, indent=2)}

    @cached_property
    def _in_files(self) -> dict[str, StoredTensor]:
        return self._files.tensors("model")

    def _read_files(self) -> Tensors:
        """Yield the tensors under the names, and in the layouts, that the files have."""
        return ((name, tensor.read()) for name, tensor in self._in_files.items())

    def source_files(self) -> dict[str, bytes]:
        return self._files.source_files()


class BuiltInModel(PretrainedModel):
    @cached_property
    def _decoder(self) -> DecoderConfig:
        return decoder_config_of(self.settings, self.path / "config.json")

    @property
    def config(self) -> ModelConfig:
        return cast(ModelConfig, self._decoder)

    @cached_property
    def is_of_mlx(self) -> bool:
        """True if MLX wrote it. Only its text model is then read, since the rest has layouts of its own."""
        if self.scheme:
            return isinstance(self.scheme, Mlx)
        return any(tensor.format == "mlx" for tensor in self._in_files.values())

    @property
    def is_wrapped(self) -> bool:
        return is_wrapped(self.settings)

    @cached_property
    def _sources(self) -> Mapping[str, Source]:
        return self.scheme.gathered(self._in_files) if self.scheme else self._in_files

    @cached_property
    def names(self) -> TensorNames:
        if self.is_of_mlx:
            return MlxNames.of(self._decoder, is_wrapped=self.is_wrapped)
        names = TensorNames.found_in(self._decoder, self._sources)
        if names.experts_apart:
            shapes = (shape for name, shape in self._shapes.items() if ".experts." in name)
            _check_claim(self._files, max((shape[0] for shape in shapes), default=0), "experts")
        return names

    @property
    def needs_mlx_lm(self) -> bool:
        """True if MLX wrote it in a way that Transformers does not read."""
        if not self.is_of_mlx:
            return False
        usual = TensorNames.published(self._decoder, is_wrapped=False)
        return bool(self.scheme) or self.is_wrapped or self.names.stored != usual.stored

    @property
    def has_images(self) -> bool:
        """True if Transformers builds the text model as a part of a larger one."""
        wrapper = self._decoder.hf_format.wrapper
        is_only_wrapped = wrapper is not None and wrapper.is_needed and "vision_config" not in self.settings
        return self.is_wrapped and not is_only_wrapped and not self.is_of_mlx

    def in_transformers(self, trust_code: bool) -> "TransformersModel":
        return TransformersModel(self._files, self.settings, trust_code)

    def _is_unused(self, name: str) -> bool:
        """Return whether a tensor is no part of the text model, as an image encoder's are."""
        if name == self.names.head:
            return False
        if self.is_wrapped and not name.startswith(self.names.body):
            return True
        if _MULTI_TOKEN.search(name):
            return True
        # Published files have keys and values for the blocks that take them from earlier ones too.
        found = _KEYS_OR_VALUES.search(name)
        return bool(found and int(found[1]) in self._blocks_without_keys)

    @cached_property
    def _blocks_without_keys(self) -> set[int]:
        mixers = enumerate(block.mixer for block in self._decoder.architecture().blocks)
        return {index for index, mixer in mixers if isinstance(mixer, Attention) and mixer.reuses_kv}

    @cached_property
    def _stored(self) -> dict[str, list[Source]]:
        """The parts of each tensor by our names, in the order of the forward pass."""
        stored = self.names.stored
        expected = {name: TensorSpec(tensor.shape, "") for tensor in stored.values() for name in tensor.names}
        found = {
            name: tensor
            for name, tensor in self._sources.items()
            if name in expected or not (_DERIVED.search(name) or self._is_unused(name))
        }
        if HEAD not in stored and (head := found.pop(self.names.head, None)):
            tied = found.setdefault(next(iter(expected)), head)
            if tied is not head and not np.array_equal(tied.read(), head.read()):
                raise InputError(
                    f"{self.path} has a `{head.name}` of its own, but `tie_word_embeddings` is true in its "
                    f"config.json. Set that to false."
                )
        for name, tensor in found.items():
            if tensor.spec.dtype not in ("float64", *PRECISIONS.values()):
                raise quantized_error(self.path, f"`{name}` is {tensor.spec.dtype}")
        for name, place in stored.items():
            if place.is_transposed and isinstance(found.get(place.names[0]), QuantizedMatrix):
                if not (self.scheme and self.scheme.is_out_by_in):
                    raise quantized_error(self.path, f"`{place.names[0]}` is stored as [in, out]")
                expected[place.names[0]] = TensorSpec(self._shapes[name], "")
        specs = {name: tensor.spec for name, tensor in found.items()}
        check_fit(
            expected, specs, self.path, "its own config.json", fix="Name a whole causal language model."
        )
        return {name: [found[part] for part in tensor.names] for name, tensor in stored.items()}

    @cached_property
    def _shapes(self) -> dict[str, Shape]:
        return {one.name: one.shape for one in self.config.parameters()}

    def stored_specs(self) -> dict[str, TensorSpec]:
        return {name: TensorSpec(self._shapes[name], self._dtype(name)) for name in self._stored}

    def _dtype(self, name: str) -> str:
        dtypes = {part.spec.dtype for part in self._stored[name]}
        return dtypes.pop() if len(dtypes) == 1 and not self.names.stored[name].plus_one else "float32"

    def quantized_names(self) -> set[str]:
        """Return the matrices that the files have quantized, whether or not they stay packed."""
        parts = self._stored.items()
        return {name for name, own in parts if any(isinstance(part, QuantizedMatrix) for part in own)}

    def packed_formats(self) -> dict[str, PackedFormat]:
        return dict(self._formats) if self.scheme else {}

    @cached_property
    def _formats(self) -> dict[str, PackedFormat]:
        formats, decoded, parameters = {}, [], self._decoder.outline().parameters
        for name, parts in self._stored.items():
            own = {part.format if isinstance(part, QuantizedMatrix) else None for part in parts}
            format = next(iter(own)) if len(own) == 1 else None
            if format and parameters[name].role and format.fits(self._shapes[name][-1]):
                formats[name] = format
            elif any(own):
                decoded.append(name)
        if decoded:
            log.warning(
                "%s of the matrices of %s are kept in fp32, with the same values, since their widths or "
                "groups are too odd to pack, or their parts are quantized differently: %s.",
                *(len(decoded), self.path, quoted(decoded)),
            )
        return formats

    def _read_tensors(self) -> PackedTensors:
        return ((name, self._joined(name)) for name in self._stored)

    def stored_tensor(self, name: str) -> Array:
        return dense(self._joined(name))

    def tensor_readers(self) -> Iterator[tuple[str, Callable[[], Array]]]:
        return ((name, partial(self.stored_tensor, name)) for name in self._stored)

    def _joined(self, name: str) -> Array | Packed:
        place, parts, shape = self.names.stored[name], self._stored[name], self._shapes[name]
        matrices = [part for part in parts if isinstance(part, QuantizedMatrix)]
        if not matrices:
            return place.joined([part.read().astype(self._dtype(name), copy=False) for part in parts], shape)
        place = place._replace(is_transposed=False)
        if format := self._formats.get(name):
            return Packed(format, place.joined([x.rows() for x in matrices], format.packed_shape(shape)))
        weights = place.joined([part.read().astype(np.float32, copy=False) for part in parts], shape)
        if not np.isfinite(weights).all():
            raise InputError(f"{self.path} is damaged: `{name}` is not finite. Fetch it again.")
        return weights

    def unused_tensors(self) -> dict[str, Array]:
        unused = {name: tensor for name, tensor in self._sources.items() if self._is_unused(name)}
        if unused and self.is_of_mlx:
            message = "Only the text model of %s is kept, since MLX lays out the rest in its own way: %s."
            log.warning(message, self.path, quoted(unused))
            return {}
        return {name: tensor.read() for name, tensor in unused.items()}

    def source_files(self) -> dict[str, bytes]:
        """Return the files with the `config.json` of the dense model that `weights` yields."""
        files, settings = super().source_files(), without_scheme(self.settings)
        if self.is_wrapped and self.is_of_mlx:
            files = {name: x for name, x in files.items() if not fnmatchcase(name, "*processor_config.json")}
            return files | {"config.json": as_json(text_model_alone(settings, self._decoder))}
        return files | {"config.json": as_json(settings)} if self.scheme else files

    def has_fingerprint(self, sha256: str) -> bool:
        """Compare with the tensors under the files' names too, as they are for Transformers' code."""
        return super().has_fingerprint(sha256) or fingerprint_of(self._read_files()) == sha256


class TransformersModel(PretrainedModel):
    """A model that Transformers builds. Its tensors have the names of its files, which loading may change."""

    def __init__(self, files: ModelFiles, settings: dict[str, Any], trust_code: bool) -> None:
        super().__init__(files, settings)
        if self.scheme:
            raise InputError(
                f"{self.path} is quantized ({self.scheme.name}), which only the built-in models read, but "
                "this needs Transformers' code. Remove `model.type`, or name the model in bf16, fp16 or fp32."
            )
        self._trust_code = trust_code
        if trust_code:
            files.fetch_code()

    @cached_property
    def config(self) -> TransformersConfig:
        library = transformers_plugin()
        text = library.read_config(self, self._trust_code).get_text_config()
        context = getattr(text, "max_position_embeddings", None)
        return TransformersConfig(
            pretrained=self.path,
            trust_code=self._trust_code,
            vocab_size=text.vocab_size,
            context_length=context if isinstance(context, int) and context > 0 else None,
        )

    def folder_to_load(self) -> Path:
        self.stored_specs()  # This downloads and checks the files.
        if not unsupported_setting(self.settings) and BuiltInModel(self._files, self.settings).needs_mlx_lm:
            raise InputError(
                f"{self.path} has the layout of mlx-lm, which only the built-in models read. Remove "
                "`model.type`."
            )
        return self.folder

    def stored_specs(self) -> dict[str, TensorSpec]:
        return {name: tensor.spec for name, tensor in self._in_files.items()}

    def _read_tensors(self) -> Tensors:
        return self._read_files()

    def stored_tensor(self, name: str) -> Array:
        return self._in_files[name].read()

    def has_fingerprint(self, sha256: str) -> bool:
        """Compare with the tensors as a built-in model has them too, if there is one for these files."""
        if super().has_fingerprint(sha256):
            return True
        return (
            not unsupported_setting(self.settings)
            and BuiltInModel(self._files, self.settings).fingerprint == sha256
        )

    def unused_tensors(self) -> dict[str, Array]:
        """Return the layers for multi-token prediction, which Transformers drops as it loads a model.

        They lie under `mtp`, as in Qwen3.5, or follow the last block, as in DeepSeek-V3 and GLM.
        """
        text = self.settings.get("text_config") or self.settings
        first, count = text.get("num_hidden_layers") or 0, text.get("num_nextn_predict_layers") or 0
        blocks = [rf"model\.layers\.{number}\." for number in range(first, first + count)]
        pattern = re.compile("|".join([_MULTI_TOKEN.pattern, *blocks]))
        return {name: tensor.read() for name, tensor in self._in_files.items() if pattern.search(name)}

    def texts(self) -> dict[str, str]:
        patterns = ["config.json", "*processor_config.json", "chat_template.json"]
        if self._trust_code:
            patterns.append("*.py")
        names = {file.name for pattern in patterns for file in self.folder.glob(pattern)}
        return super().texts() | {
            name: self._files.text(name) for name in names if re.fullmatch(r"\w[\w.-]*", name)
        }

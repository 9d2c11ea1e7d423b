"""A complete model, as `save_pretrained` writes it."""

import json
import logging
import re
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np

from unified_trainer.engine.layout import TensorSpec
from unified_trainer.engine.protocol import Array
from unified_trainer.model_io.loading import LoadOptions
from unified_trainer.model_io.restore import check_fit
from unified_trainer.model_io.saved_model import GENERATION_CONFIG, SavedModel, Tensors
from unified_trainer.model_io.transformers_model import transformers_plugin
from unified_trainer.models import ModelConfig, TransformersConfig
from unified_trainer.models.family import DecoderConfig
from unified_trainer.utils.dtypes import PRECISIONS
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.models.files import ModelFiles, StoredTensor, quantized_error
from unified_trainer_hf.models.settings import read_settings, unsupported_setting

log = logging.getLogger("unified_trainer.hf")

_DERIVED = re.compile(r"\.attn\.(masked_)?bias$|\.inv_freq$")
"""Masks and frequencies, which older versions stored."""
_HEAD = "lm_head.weight"


def open_pretrained(files: ModelFiles, options: LoadOptions) -> "PretrainedModel":
    settings = files.json("config.json")
    for name in ("quantization_config", "quantization"):
        if settings.get(name):
            raise quantized_error(files.path, f"its config.json has `{name}`")
    if options.in_transformers is None and (unsupported := unsupported_setting(settings)):
        log.info("%s is no built-in model (%s), so Transformers builds it.", files.path, unsupported)
    elif not options.in_transformers:
        return BuiltInModel(files, settings)
    return TransformersModel(files, settings, options.trust_code)


class PretrainedModel(SavedModel):
    def __init__(self, files: ModelFiles, settings: dict[str, Any]) -> None:
        self._files, self._settings = files, settings
        self.path, self.commit, self.tokenizer = files.path, files.commit, files.tokenizer
        name = files.path.as_posix() if files.commit else settings.get("base_model")
        self.hub_name = name if name and isinstance(name, str) else None

    @property
    def folder(self) -> Path:
        return self._files.folder

    @property
    def expected_dtype(self) -> str:
        if not self.commit:
            return self.stored_in
        named = self._settings.get("dtype") or self._settings.get("torch_dtype")
        return next((short for short, name in PRECISIONS.items() if name == named), "fp32")

    def texts(self) -> dict[str, str]:
        keys = (key for key in self._settings if re.fullmatch("(bos|eos|pad)_token_id", key))
        ids = {key: self._settings[key] for key in keys if self._settings[key] is not None}
        generation = self._files.json(GENERATION_CONFIG) if self._files.has(GENERATION_CONFIG) else {}
        return {GENERATION_CONFIG: json.dumps(ids | generation, indent=2)}

    def source_files(self) -> dict[str, bytes]:
        return self._files.source_files()


class BuiltInModel(PretrainedModel):
    @cached_property
    def _decoder(self) -> DecoderConfig:
        return read_settings(self._settings, self.path / "config.json")

    @property
    def config(self) -> ModelConfig:
        return cast(ModelConfig, self._decoder)

    @cached_property
    def _stored(self) -> dict[str, StoredTensor]:
        """The tensors by our names, in the order of the forward pass."""
        config, found = self._decoder, self._files.tensors("model")
        expected = {}
        for parameter in config.parameters():
            is_transposed = parameter.name.endswith(config.hf_format.transposed)
            expected[parameter.name] = TensorSpec(
                parameter.shape[::-1] if is_transposed else parameter.shape, ""
            )
        embedding = next(iter(expected))
        body = embedding.partition(".")[0]  # A model that was saved without its head lacks this prefix.
        found = {
            f"{body}.{name}" if f"{body}.{name}" in expected else name: tensor
            for name, tensor in found.items()
            if not _DERIVED.search(name)
        }
        if config.architecture().head is None and (head := found.pop(_HEAD, None)):
            tied = found.setdefault(embedding, head)
            if tied is not head and not np.array_equal(tied.read(), head.read()):
                raise InputError(
                    f"{self.path} has a `{_HEAD}` of its own, but `tie_word_embeddings` is true in its "
                    f"config.json. Set that to false."
                )
        for name, tensor in found.items():
            if "float" not in tensor.spec.dtype:
                raise quantized_error(self.path, f"`{name}` is {tensor.spec.dtype}")
        specs = {name: tensor.spec for name, tensor in found.items()}
        check_fit(
            expected, specs, self.path, "its own config.json", fix="Name a whole causal language model."
        )
        return {name: found[name] for name in expected}

    def stored_specs(self) -> dict[str, TensorSpec]:
        shapes = {parameter.name: parameter.shape for parameter in self.config.parameters()}
        return {name: TensorSpec(shapes[name], tensor.spec.dtype) for name, tensor in self._stored.items()}

    def _read_tensors(self) -> Tensors:
        tensors, transposed = self._stored.items(), self._decoder.hf_format.transposed
        return ((name, x.read().T if name.endswith(transposed) else x.read()) for name, x in tensors)


class TransformersModel(PretrainedModel):
    """A model that Transformers builds. Its tensors have the names of its files, which loading may change."""

    def __init__(self, files: ModelFiles, settings: dict[str, Any], trust_code: bool) -> None:
        super().__init__(files, settings)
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

    @cached_property
    def _stored(self) -> dict[str, StoredTensor]:
        return self._files.tensors("model")

    def folder_to_load(self) -> Path:
        self.stored_specs()  # This downloads and checks the files.
        return self.folder

    def stored_specs(self) -> dict[str, TensorSpec]:
        return {name: tensor.spec for name, tensor in self._stored.items()}

    def _read_tensors(self) -> Tensors:
        return ((name, tensor.read()) for name, tensor in self._stored.items())

    def unused_tensors(self) -> dict[str, Array]:
        """Return the layers for multi-token prediction, which Transformers drops as it loads a model.

        They lie under `mtp`, as in Qwen3.5, or follow the last block, as in DeepSeek-V3 and GLM.
        """
        text = self._settings.get("text_config") or self._settings
        first, count = text.get("num_hidden_layers") or 0, text.get("num_nextn_predict_layers") or 0
        blocks = [rf"model\.layers\.{number}\." for number in range(first, first + count)]
        pattern = re.compile("|".join([r"(^|\.)mtp[._]", *blocks]))
        return {name: tensor.read() for name, tensor in self._stored.items() if pattern.search(name)}

    def texts(self) -> dict[str, str]:
        patterns = ["config.json", "*processor_config.json", "chat_template.json"]
        if self._trust_code:
            patterns.append("*.py")
        names = {file.name for pattern in patterns for file in self.folder.glob(pattern)}
        return super().texts() | {
            name: self._files.text(name) for name in names if re.fullmatch(r"\w[\w.-]*", name)
        }

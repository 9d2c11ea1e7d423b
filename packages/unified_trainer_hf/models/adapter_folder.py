"""What the folders of PEFT's and mlx-lm's adapters share: the base that they name, and their small files."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from pydantic import BaseModel, ValidationError

from unified_trainer.checkpoint.manifest import Base
from unified_trainer.engine.layout import TensorSpec
from unified_trainer.model_io.export import OWN_BASE
from unified_trainer.model_io.loading import LoadOptions, open_base
from unified_trainer.model_io.restore import check_fit
from unified_trainer.model_io.saved_model import GENERATION_CONFIG, SavedModel, Tensors
from unified_trainer.models import TextModelConfig
from unified_trainer.models.adapter_choice import plan_adapter
from unified_trainer.models.lora import LoraConfig
from unified_trainer.models.outline import Outline
from unified_trainer.models.quantizer import QuantizationConfig
from unified_trainer.models.source_files import model_part
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.models.files import LazyTensor, ModelFiles

SETTINGS = "adapter_config.json"
FINGERPRINT, QUANTIZATION = "unified_trainer.base_sha256.v1", "unified_trainer.quantization.v1"
"""Keys in the tensors' metadata. The second has a `Rounding`, if the named base is still dense."""


class Rounding(BaseModel):
    """How a run quantized its dense base as it loaded."""

    settings: QuantizationConfig
    in_transformers: bool
    """True if Transformers built the model, which decides the matrices that were rounded."""


class Contents(NamedTuple):
    config: TextModelConfig
    tensors: dict[str, LazyTensor]


class AdapterFolder(SavedModel):
    """An adapter that another library has saved, or that was exported for one."""

    is_adapter = True
    stem: ClassVar[str]
    """The name of the tensors' file, without its ending."""
    base_key: ClassVar[str]
    """The setting that names the base."""

    def __init__(self, files: ModelFiles, options: LoadOptions) -> None:
        self._files, self._options, self._settings = files, options, files.json(SETTINGS)
        self.path, self.commit = files.path, files.commit

    @cached_property
    def tokenizer(self) -> str | None:  # type: ignore[override]
        return self._files.tokenizer or self.base.tokenizer

    @cached_property
    def hub_name(self) -> str | None:  # type: ignore[override]
        return self.base.hub_name

    @property
    def folder(self) -> Path:
        return self.base.folder

    @property
    def own_folder(self) -> Path:
        return self._files.folder

    @cached_property
    def base(self) -> SavedModel:
        return self._open_base()

    def _open_base(self) -> SavedModel:
        name, revision = self._settings.get(self.base_key), self._settings.get("revision")
        if not (self._options.base or (name and isinstance(name, str))):
            raise InputError(f"{self.path / SETTINGS} names no base. Set its `{self.base_key}`.")
        sha256 = self._files.metadata(self.stem).get(FINGERPRINT)
        if Path(str(name)).name == OWN_BASE and self._files.has(f"{OWN_BASE}/config.json"):
            name = (self.path / OWN_BASE).as_posix()  # It has moved along with the adapter.
        record = Base(path=str(name), revision=str(revision) if revision else None, sha256=sha256)
        options = self._options
        if rounding := self._rounding:
            if options.in_transformers not in (None, rounding.in_transformers):
                raise InputError(
                    f"{self.path} was trained with `model.quantization`, which rounds other matrices with "
                    "this `model.type` than it did there. Remove the type."
                )
            options = replace(options, in_transformers=rounding.in_transformers)
        return open_base(record, self.path, options, f"`{self.base_key}` in its {SETTINGS}")

    @property
    def config(self) -> TextModelConfig:
        return self._contents.config

    @cached_property
    def _contents(self) -> Contents:
        raise NotImplementedError

    def _checked(
        self, lora: LoraConfig, outline: Outline, tensors: dict[str, LazyTensor], changes: Mapping[str, Any]
    ) -> Contents:
        """Return the contents, if the settings choose just these tensors. `changes` are to the base's."""
        try:
            expected = {x.name: TensorSpec(x.shape, "") for x in plan_adapter(lora, outline).parameters()}
        except InputError as error:
            raise InputError(f"{self.path} does not fit its base, {self.base.path}: {error}") from None
        specs = {name: tensor.spec for name, tensor in tensors.items()}
        check_fit(expected, specs, self.path, f"its base, {self.base.path}", fix="Name its own base.")
        update = {**changes, "lora": lora, "quantization": self._rounding and self._rounding.settings}
        return Contents(self.base.config.model_copy(update=update), tensors)

    @cached_property
    def _rounding(self) -> Rounding | None:
        text = self._files.metadata(self.stem).get(QUANTIZATION)
        try:
            return None if text is None else Rounding.model_validate_json(text)
        except ValidationError:
            raise InputError(
                f"{self.path / self.stem}.safetensors is damaged, or from a later release. Export it again."
            ) from None

    def stored_specs(self) -> dict[str, TensorSpec]:
        return {name: tensor.spec for name, tensor in self._contents.tensors.items()}

    def _read_tensors(self) -> Tensors:
        return ((name, tensor.read()) for name, tensor in self._contents.tensors.items())

    def texts(self) -> dict[str, str]:
        texts = self.base.texts()
        if self._files.has(GENERATION_CONFIG):
            texts[GENERATION_CONFIG] = json.dumps(self._files.json(GENERATION_CONFIG), indent=2)
        return texts

    def source_files(self) -> dict[str, bytes]:
        """Return those of its base, but for the ones that it brings itself."""
        base_files, files = self.base.source_files(), self._files.source_files()
        files.pop("config.json", None)
        return (model_part(base_files) if self._files.tokenizer else base_files) | files

    def _unusable(self, what: str) -> InputError:
        return InputError(f"{self.path / SETTINGS} has no usable {what}. Correct it.")

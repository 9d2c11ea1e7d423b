"""A LoRA adapter as PEFT writes and reads it."""

import json
import logging
import math
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from unified_trainer.checkpoint.folder import save_tensors
from unified_trainer.checkpoint.manifest import Base
from unified_trainer.engine.layout import TensorSpec
from unified_trainer.model_io.export import Export
from unified_trainer.model_io.loading import LoadOptions, open_base
from unified_trainer.model_io.restore import check_fit
from unified_trainer.model_io.saved_model import GENERATION_CONFIG, SavedModel, Tensors
from unified_trainer.model_io.transformers_model import transformers_plugin
from unified_trainer.models import TextModelConfig
from unified_trainer.models.family import DecoderConfig
from unified_trainer.models.lora import DOWN, UP, LoraConfig
from unified_trainer.models.source_files import model_part, write_files
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.export import write_folder
from unified_trainer_hf.export_files import adapter_files
from unified_trainer_hf.model_card import model_card
from unified_trainer_hf.models.files import ModelFiles, StoredTensor
from unified_trainer_hf.models.pretrained import PretrainedModel, open_pretrained

log = logging.getLogger("unified_trainer.hf")

SETTINGS = "adapter_config.json"
_STEM, _PREFIX, _FINGERPRINT = "adapter_model", "base_model.model.", "unified_trainer.base_sha256.v1"
_OWN_BASE = "base"
"""The folder, in an adapter's, that holds its base if that was a run."""
_PLAIN = {
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "base_model_name_or_path", "revision"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("task_type", "auto_mapping", "inference_mode", "peft_version", "megatron_core", "qalora_group_size"),
    *("runtime_config", "eva_config", "ensure_weight_tying"),
}
"""Settings that we follow, or that the tensors tell, or that change nothing. Any other must be off."""
_ONLY = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
"""Settings with the only values that we take. The other ways to initialise change the base."""


class Adapter(SavedModel):
    is_adapter = True

    def __init__(self, files: ModelFiles, options: LoadOptions) -> None:
        self._files, self._options, self._settings = files, options, files.json(SETTINGS)
        for name, value in self._settings.items():
            is_plain = value in _ONLY[name] if name in _ONLY else name in _PLAIN or not value
            if not is_plain:
                raise self._not_plain(f"`{name}`: {value!r}")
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

    @cached_property
    def base(self) -> SavedModel:
        name, revision = self._settings.get("base_model_name_or_path"), self._settings.get("revision")
        if not (self._options.base or (name and isinstance(name, str))):
            raise InputError(f"{self.path / SETTINGS} names no base. Set its `base_model_name_or_path`.")
        sha256 = self._files.metadata(_STEM).get(_FINGERPRINT)
        if Path(str(name)).name == _OWN_BASE and self._files.has(f"{_OWN_BASE}/config.json"):
            name = (self.path / _OWN_BASE).as_posix()  # It has moved along with the adapter.
        record = Base(path=str(name), revision=str(revision) if revision else None, sha256=sha256)
        return open_base(record, self.path, self._options, f"`base_model_name_or_path` in its {SETTINGS}")

    @cached_property
    def config(self) -> TextModelConfig:
        base, settings = self.base.config, self._settings
        try:
            sizes = {"rank": settings.get("r", 8), "alpha": settings.get("lora_alpha", 8)}
            lora = LoraConfig.model_validate(sizes | {"dropout": settings.get("lora_dropout") or 0})
        except ValidationError:
            raise InputError(
                f"{self.path / SETTINGS} has no usable `r`, `lora_alpha` or `lora_dropout`. Correct it."
            ) from None
        if settings.get("use_rslora"):
            lora = lora.model_copy(update={"alpha": lora.alpha * math.sqrt(lora.rank)})
        adapted = [name.removesuffix(DOWN) for name in self._stored if name.endswith(DOWN)]
        if not isinstance(base, DecoderConfig):
            return base.model_copy(update={"lora": lora.describing(adapted, {})})
        layers = base.linear_layers()
        if other := [name for name in adapted if name not in layers]:
            raise InputError(
                f"{self.path} adapts `{other[0]}`, which is no linear layer in a block of {self.base.path}. "
                f"Name its own base, or merge it with PEFT first."
            )
        lora = lora.describing(adapted, layers)
        expected = {factor.name: TensorSpec(factor.shape, "") for factor in lora.parameters(layers)}
        check_fit(
            expected, self.stored_specs(), self.path, f"its base, {self.base.path}", fix="Name its own base."
        )
        return base.model_copy(update={"lora": lora})

    @cached_property
    def _stored(self) -> dict[str, StoredTensor]:
        stored = {name.removeprefix(_PREFIX): tensor for name, tensor in self._files.tensors(_STEM).items()}
        if other := [name for name in stored if not name.endswith((DOWN, UP))]:
            raise self._not_plain(f"the tensor `{other[0]}`")
        if not any(name.endswith(DOWN) for name in stored):
            raise self._not_plain("no `lora_A`")
        return stored

    def stored_specs(self) -> dict[str, TensorSpec]:
        return {name: tensor.spec for name, tensor in self._stored.items()}

    def _read_tensors(self) -> Tensors:
        return ((name, tensor.read()) for name, tensor in self._stored.items())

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

    def _not_plain(self, sign: str) -> InputError:
        return InputError(
            f"{self._files.path} has {sign}, but only plain LoRA is implemented. Merge the adapter with "
            f"PEFT's `merge_and_unload`, and name the merged model."
        )


def write_adapter(folder: Path, job: Export) -> None:
    saved, model = job.saved, job.saved.config
    base, lora = saved.base, model.lora
    assert base is not None and lora is not None
    _check_same_settings(model, base)
    tensors = {_PREFIX + name: tensor for name, tensor in job.converted(saved.stored_tensors(ema=job.ema))}
    adapted = [name.removesuffix(DOWN) for name in saved.stored_specs() if name.endswith(DOWN)]
    if model.type != "transformers" and not lora.layers:
        adapted = list(lora.targets or dict.fromkeys(name.rpartition(".")[2] for name in adapted))
    base_name = (base.path if base.commit else base.path.resolve()).as_posix()
    if model.frozen_dtype not in ("auto", "fp32", base.stored_in):
        log.warning(
            "The adapter was trained on a base rounded to %s. Load the base in that type in PEFT too.",
            model.frozen_dtype,
        )
    if not isinstance(base, PretrainedModel):
        base, base_name = _export_base(folder, job, base), (job.out.resolve() / _OWN_BASE).as_posix()
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        **_loader_settings(model, base),
        "base_model_name_or_path": base_name,
        "revision": base.commit,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": adapted,
        "fan_in_fan_out": isinstance(model, DecoderConfig) and bool(model.hf_format.transposed),
        "bias": "none",
        "inference_mode": True,
    }
    texts = {SETTINGS: json.dumps(settings, indent=2), "README.md": model_card(job, is_adapter=True)}
    write_files(folder, {**adapter_files(saved), **texts})
    save_tensors(folder / f"{_STEM}.safetensors", tensors, {_FINGERPRINT: base.fingerprint})


def _export_base(folder: Path, job: Export, base: SavedModel) -> SavedModel:
    """Write a base that is a run into the adapter's folder, since PEFT cannot read a checkpoint."""
    (folder / _OWN_BASE).mkdir()
    write_folder(folder / _OWN_BASE, replace(job, saved=base, out=job.out / _OWN_BASE, ema=False))
    model = base.config
    trust_code = model.type == "transformers" and model.trust_code
    options = LoadOptions(in_transformers=model.type == "transformers", trust_code=trust_code)
    return open_pretrained(ModelFiles.open(folder / _OWN_BASE, None), options)


def _loader_settings(model: TextModelConfig, base: SavedModel) -> dict[str, Any]:
    """Return the settings by which PEFT's `Auto` classes build the model that was trained.

    For the task `CAUSAL_LM`, they would build only the text part of an image-and-text model, or refuse it.
    """
    if model.type == "transformers":
        library = transformers_plugin()
        if (name := library.auto_class_name(base, model.trust_code)) != "AutoModelForCausalLM":
            mapping = {"base_model_class": name, "parent_library": "transformers"}
            return {"task_type": None, "auto_mapping": mapping}
    return {"task_type": "CAUSAL_LM"}


def _check_same_settings(model: TextModelConfig, base: SavedModel) -> None:
    free = {"pretrained", "revision", "lora", "frozen_dtype", "dropout", "context_length", "trust_code"}
    theirs = base.config.model_dump(exclude=free)
    for name, value in model.model_dump(exclude=free).items():
        if value != theirs[name]:
            raise InputError(
                f"The adapter was trained with `model.{name}`: {value}, but {base.path} has {theirs[name]}, "
                f"which PEFT would use. Use `--format hf`."
            )

"""A LoRA adapter that PEFT has saved."""

import logging
from collections.abc import Mapping
from functools import cached_property
from typing import Any, cast

import numpy as np
from pydantic import ValidationError

from unified_trainer.engine.layout import TensorSpec
from unified_trainer.engine.protocol import Array
from unified_trainer.model_io.loading import LoadOptions
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.models.adapter import ROWS
from unified_trainer.models.adapter_choice import (
    as_pattern,
    shortest_also_train,
    shortest_targets,
)
from unified_trainer.models.lora import LoraConfig, matching_keys
from unified_trainer.models.outline import Outline
from unified_trainer.models.parameter import has_dotted_suffix
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.models.adapter_folder import AdapterFolder, Contents
from unified_trainer_hf.models.files import LazyTensor, ModelFiles
from unified_trainer_hf.models.peft_names import PeftNames
from unified_trainer_hf.models.peft_tensors import PeftTensors
from unified_trainer_hf.models.pretrained import BuiltInModel

log = logging.getLogger("unified_trainer.hf")

_PLAIN = {
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "base_model_name_or_path", "revision"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("task_type", "auto_mapping", "inference_mode", "peft_version", "megatron_core", "qalora_group_size"),
    *("runtime_config", "eva_config", "ensure_weight_tying", "modules_to_tie"),
    *("use_dora", "rank_pattern", "alpha_pattern", "target_parameters", "modules_to_save"),
    "trainable_token_indices",
}
"""The settings that may have any value: we follow them, or they change nothing. Any other must be off."""
_ONLY = {
    "peft_type": ("LORA",),
    "bias": ("none", "all", "lora_only"),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
"""The settings of which we take only these values. Most other ways to initialise change the base."""


class PeftAdapter(AdapterFolder):
    stem, base_key = "adapter_model", "base_model_name_or_path"

    def __init__(self, files: ModelFiles, options: LoadOptions) -> None:
        super().__init__(files, options)
        for name, value in self._settings.items():
            is_plain = value in _ONLY[name] if name in _ONLY else name in _PLAIN or not value
            if not is_plain:
                raise self._not_plain(f"`{name}`: {value!r}")
        for name in ("modules_to_save", "target_parameters"):
            if not isinstance(self._settings.get(name) or [], list):
                raise self._unusable(f"`{name}`")

    def _open_base(self) -> SavedModel:
        base = super()._open_base()
        may_use_transformers = (
            self._options.in_transformers is None and isinstance(base, BuiltInModel) and base.has_images
        )
        if may_use_transformers and (foreign := self._tensors_for(PeftNames.of(base)).foreign):
            message = "%s adapts `%s`, which the built-in model lacks, so Transformers builds it."
            log.info(message, self.path, foreign[0])
            return cast(BuiltInModel, base).in_transformers(self._options.trust_code)
        return base

    def _tensors_for(self, names: PeftNames) -> PeftTensors:
        return PeftTensors(self._files.tensors(self.stem), names, self._settings)

    @cached_property
    def _contents(self) -> Contents:
        base, names = self.base.config, PeftNames.of(self.base)
        found, outline = self._tensors_for(names), names.outline
        self._check_has_a_place(found)
        ids = self._token_ids(found, outline)
        untie = self._settle_tie(found, outline)
        for table in [table for table in ids if f"{table}.weight" in found.whole]:
            _write_rows(found.tensors, table, ids.pop(table))
        sizes = [max(own, default=0) + 1 for own in ids.values()]
        tables = (f"{table}.weight" for table in (outline.embeddings[0], outline.head))
        sizes += [found.tensors[name].spec.shape[0] for name in tables if name in found.whole]
        changes: dict[str, Any] = {"vocab_size": max([base.vocab_size, *sizes])}
        if untie:
            changes |= {"tie_embeddings": False} if names.built_in else {"untie_head": True}
        outline = outline.resized(changes["vocab_size"], untie=untie)
        lora = self._lora(found, outline, ids)
        if names.built_in:
            lora = shortest_targets(lora, found.targets, outline)
        return self._checked(lora, outline, found.tensors, changes)

    def _check_has_a_place(self, found: PeftTensors) -> None:
        if found.foreign:
            fix = "Name its own base, or merge it with PEFT first."
            if isinstance(self.base, BuiltInModel) and self.base.has_images:
                fix = "Without `model.type`, Transformers builds the whole model, on torch or Lightning."
            raise InputError(
                f"{self.path} adapts `{found.foreign[0]}`, which is no linear layer in a block of "
                f"{self.base.path}. {fix}"
            )
        if not found.targets:
            raise self._not_plain("no `lora_A`")

    def _token_ids(self, found: PeftTensors, outline: Outline) -> dict[str, tuple[int, ...]]:
        """Return the ids of each table's rows. A plain list is for the embedding."""
        given, ids = self._settings.get("trainable_token_indices"), {}
        by_module = given if isinstance(given, dict) else {found.rows.get(outline.embeddings[0], ""): given}
        for table, path in found.rows.items():
            own = next((own for key, own in by_module.items() if has_dotted_suffix(path, [key])), None)
            if own is None and table == outline.head and outline.is_tied:  # A copy of the embedding's
                del found.tensors[table + ROWS]
                continue
            rows = found.tensors[table + ROWS].spec.shape[:1]
            if not (isinstance(own, list) and (len(own),) == rows and all(type(x) is int for x in own)):
                raise self._unusable("`trainable_token_indices`")
            ids[table] = tuple(own)
        if outline.is_tied and outline.head in ids and ids[outline.head] == ids.get(outline.embeddings[0]):
            del ids[outline.head], found.tensors[outline.head + ROWS]
        return ids

    def _settle_tie(self, found: PeftTensors, outline: Outline) -> bool:
        """Return whether PEFT has trained a tied head apart. If not, leave out its copy of the embedding."""
        if not outline.is_tied:
            return False
        embedding, head = f"{outline.embeddings[0]}.weight", f"{outline.head}.weight"
        saved = self._settings.get("modules_to_save") or ()
        paths = (
            found.whole[name].removesuffix(".weight") for name in (embedding, head) if name in found.whole
        )
        are_copied = any(has_dotted_suffix(path, saved) for path in paths)
        if outline.head + ROWS in found.tensors or (
            are_copied and not self._settings.get("ensure_weight_tying")
        ):
            return True
        if head in found.whole:
            found.whole.setdefault(embedding, found.whole.pop(head))
            found.tensors.setdefault(embedding, found.tensors.pop(head))
        return False

    def _lora(self, found: PeftTensors, outline: Outline, ids: Mapping[str, tuple[int, ...]]) -> LoraConfig:
        """Return the settings that choose the adapter's tensors, and give each layer its scale."""
        settings = self._settings
        values = {"rank": settings.get("r", 8), "alpha": settings.get("lora_alpha", 8)}
        values |= {name: settings.get(name) or {} for name in ("rank_pattern", "alpha_pattern")}
        values["dropout"] = settings.get("lora_dropout") or 0
        try:
            theirs = LoraConfig.model_validate(
                values | {"variant": "rslora" if settings.get("use_rslora") else "lora"}
            )
            tokens = LoraConfig(train_tokens=dict(ids)).train_tokens
        except ValidationError:
            raise self._unusable("`r`, `lora_alpha`, `lora_dropout`, patterns or token indices") from None
        lora = theirs.model_copy(update={"variant": "dora"}) if settings.get("use_dora") else theirs
        ranks, alphas = {}, {}
        for layer, (name, parts) in found.targets.items():
            rank = _value(theirs.rank_pattern, name, theirs.rank)
            alpha = _value(theirs.alpha_pattern, name, theirs.alpha)
            if lora.variant == "dora":  # It may have rsLoRA's scale.
                alpha = theirs.plain_alpha(alpha, rank)
            ranks[layer], alphas[layer] = rank * parts, alpha * (parts / lora.plain_alpha(1, parts))
        alpha = theirs.plain_alpha(theirs.alpha, theirs.rank) if lora.variant == "dora" else theirs.alpha
        if len({ids.get(table) for table in outline.tables if f"{table}.weight" not in found.whole}) <= 1:
            tokens = next(iter(ids.values()), ())
        return lora.model_copy(
            update={
                "alpha": alpha,
                "targets": tuple(found.targets),
                "rank_pattern": as_pattern(ranks, theirs.rank, theirs.rank_pattern),
                "alpha_pattern": as_pattern(alphas, alpha, theirs.alpha_pattern),
                "also_train": shortest_also_train(found.whole, outline),
                "train_tokens": tokens,
            }
        )

    def _not_plain(self, sign: str) -> InputError:
        return InputError(
            f"{self._files.path} has {sign}, but only LoRA, rsLoRA and DoRA are implemented. Merge the "
            "adapter with PEFT's `merge_and_unload`, and name the merged model."
        )


def _value(pattern: Mapping[str, Any], name: str, default: Any) -> Any:
    return next((pattern[key] for key in matching_keys(pattern, name)), default)


def _write_rows(tensors: dict[str, LazyTensor], table: str, ids: tuple[int, ...]) -> None:
    """Move a table's rows into its whole matrix, which PEFT saves too if the vocabulary has grown."""
    whole, rows = tensors[f"{table}.weight"], tensors[table + ROWS]
    if max(ids, default=0) >= whole.spec.shape[0] or rows.spec.shape[1:] != whole.spec.shape[1:]:
        return  # They are then refused, as tensors without a place.

    def read() -> Array:
        matrix = whole.read().astype(np.float32)
        matrix[list(ids)] = rows.read()
        return matrix

    tensors[f"{table}.weight"] = LazyTensor(TensorSpec(whole.spec.shape, "float32"), read)
    del tensors[table + ROWS]

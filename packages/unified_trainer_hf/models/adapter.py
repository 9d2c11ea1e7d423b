"""`export --format peft`: an adapter as PEFT reads it."""

import json
import logging
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from unified_trainer.checkpoint.folder import save_tensors
from unified_trainer.jobs.export.types import check_disk
from unified_trainer.model_io.export import OWN_BASE, Export
from unified_trainer.model_io.frozen_base import FrozenBase
from unified_trainer.model_io.loading import CheckpointModel
from unified_trainer.model_io.saved_model import SavedModel, Tensors
from unified_trainer.model_io.transformers_model import transformers_plugin
from unified_trainer.models import TextModelConfig
from unified_trainer.models.adapter import DOWN, MAGNITUDE, ROWS, UP, AdapterPlan
from unified_trainer.models.adapter_choice import as_pattern, plan_adapter
from unified_trainer.models.family import DecoderConfig
from unified_trainer.models.lora import ALL_LINEAR, LoraConfig
from unified_trainer.models.source_files import write_files
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.export import write_folder
from unified_trainer_hf.export_files import adapter_files
from unified_trainer_hf.model_card import model_card
from unified_trainer_hf.models.adapter_folder import SETTINGS
from unified_trainer_hf.models.exported_base import check_same_settings, common_obstacle, named_base
from unified_trainer_hf.models.peft_names import PREFIX, ROWS_IN_PEFT, TOKENS, WRAPPED, PeftNames, flat_factor
from unified_trainer_hf.models.pretrained import BuiltInModel
from unified_trainer_hf.models.quantized.nf4 import Nf4
from unified_trainer_hf.models.saved_peft_adapter import PeftAdapter

log = logging.getLogger("unified_trainer.hf")


def write_adapter(folder: Path, job: Export) -> None:
    saved, model = job.saved, job.saved.config
    base, lora = saved.base, model.lora
    assert base is not None and lora is not None
    check_same_settings(model, base, "PEFT")
    obstacle = _obstacle(model, base)
    is_copied_as_trained = obstacle and not job.adapter_only
    if FrozenBase(base, model).is_narrowed and not is_copied_as_trained:
        log.warning(
            "The adapter was trained on a base rounded to %s. Load the base in that type in PEFT too.",
            model.frozen_dtype,
        )
    named = named_base(folder, job, obstacle, partial(_write_base, job, base))
    base = named.saved
    if isinstance(base, BuiltInModel) and base.scheme and not (obstacle or isinstance(base.scheme, Nf4)):
        message = "For PEFT, load %s with `dequantize=True` in its quantization config. It is in %s."
        log.warning(message, base.path, base.scheme.name)
    has_images = isinstance(base, BuiltInModel) and base.has_images
    names = PeftNames.of(base, has_images=has_images)
    plan = _plan(saved, lora, names)
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        **_loader_settings(model, base, has_images),
        PeftAdapter.base_key: named.name,
        "revision": base.commit,
        **_layer_settings(lora, plan, names, is_plain=not (has_images or model.type == "transformers")),
        **_other_settings(plan, names),
        "fan_in_fan_out": isinstance(model, DecoderConfig) and bool(model.hf_format.transposed),
        "bias": "none",
        "inference_mode": True,
    }
    tensors = dict(_in_peft_layout(job.converted(saved.stored_tensors(ema=job.ema)), plan, names))
    texts = {SETTINGS: json.dumps(settings, indent=2), "README.md": model_card(job, adapter_for="PEFT")}
    write_files(folder, {**adapter_files(saved), **texts})
    tensors = {PREFIX + name: tensor for name, tensor in tensors.items()}
    save_tensors(folder / f"{PeftAdapter.stem}.safetensors", tensors, named.metadata)


def _plan(saved: SavedModel, lora: LoraConfig, names: PeftNames) -> AdapterPlan:
    """Return the plan of a saved adapter. Its tensors tell the layers, which only a pass would show."""
    model, specs = saved.config, saved.stored_specs()
    assert isinstance(model, DecoderConfig) or model.type == "transformers"
    untie = model.untie_head if model.type == "transformers" else not model.outline().is_tied
    outline = names.outline.resized(model.vocab_size, untie=untie)
    layers = {name: shape for name, shape in outline.layers.items() if name + DOWN in specs}
    every = lora.model_copy(update={"targets": None, "layers": None})
    return plan_adapter(every, replace(outline, layers=layers, optional=frozenset()))


def _layer_settings(
    lora: LoraConfig, plan: AdapterPlan, names: PeftNames, *, is_plain: bool
) -> dict[str, Any]:
    """Return the settings of the adapted layers.

    Short names are for plain models. PEFT would find them in an image encoder, or take them for experts'.
    """
    bare = [layer for layer in plan.layers if layer in names.outline.bare]
    modules = [names.module(layer) for layer in plan.layers if layer not in bare]
    if is_plain and not (lora.layers or lora.also_train or names.outline.bare):
        ends = dict.fromkeys(name.rpartition(".")[2] for name in modules)
        modules = list(ends if lora.targets in (None, (ALL_LINEAR,)) else lora.targets or ())
    if bare and lora.variant == "dora":
        raise InputError(f"The adapter has DoRA on `{bare[0]}`, which PEFT cannot. Use `--format hf`.")
    if bare and lora.dropout:
        log.info("PEFT has no dropout for the adapters of experts and routers, so `lora_dropout` is 0.")
    settings = {
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        "lora_dropout": 0.0 if bare else lora.dropout,
        "target_modules": modules,
    }
    layers = {names.target(name): layer for name, layer in plan.layers.items()}
    ranks = {name: layer.rank for name, layer in layers.items()}
    alphas = {name: layer.alpha for name, layer in layers.items()}
    if_used = {
        "target_parameters": [names.target(layer) for layer in bare],
        "rank_pattern": as_pattern(ranks, lora.rank, lora.rank_pattern),
        "alpha_pattern": as_pattern(alphas, lora.alpha, lora.alpha_pattern),
        "use_rslora": lora.variant == "rslora",
        "use_dora": lora.variant == "dora",
    }
    return settings | {key: value for key, value in if_used.items() if value}


def _other_settings(plan: AdapterPlan, names: PeftNames) -> dict[str, Any]:
    """Return the settings of whole modules and of the rows of tokens."""
    modules = _modules_to_save([names.tensor(name)[0] for name in plan.whole], names)
    keeps_tie = plan.outline.is_tied and plan.trains_head
    if_used = {
        "modules_to_save": [*modules, plan.outline.head] if keeps_tie else modules,
        "ensure_weight_tying": keeps_tie,
        "trainable_token_indices": {names.module(table): ids for table, ids in plan.rows.items()},
    }
    return {key: value for key, value in if_used.items() if value}


def _modules_to_save(whole: Collection[str], names: PeftNames) -> list[str]:
    """Return the modules that have just such tensors. PEFT writes any other over the base's as it loads."""
    modules = dict.fromkeys(name.rpartition(".")[0] for name in whole)
    for name in names.ours:
        parts = name.split(".")
        for depth in range(1, len(parts) - (name in whole)):
            modules.pop(".".join(parts[:depth]), None)
    return list(modules)


def _in_peft_layout(tensors: Tensors, plan: AdapterPlan, names: PeftNames) -> Tensors:
    owners = names.by_owner(plan.layers)
    paths = {x: owner + WRAPPED * depth for owner, layers in owners.items() for depth, x in enumerate(layers)}
    inside = {owner: WRAPPED * len(layers) for owner, layers in owners.items()}
    inside |= {names.module(table): TOKENS + WRAPPED for table in plan.rows}
    for name, tensor in tensors:
        if name.endswith(ROWS):
            yield names.module(name.removesuffix(ROWS)) + ROWS_IN_PEFT, tensor
        elif suffix := next(filter(name.endswith, (DOWN, UP, MAGNITUDE)), None):
            path = paths[name.removesuffix(suffix)]
            yield path + suffix, flat_factor(suffix, tensor) if tensor.ndim == 3 else tensor
        else:
            theirs, is_transposed = names.tensor(name)
            module, _, leaf = theirs.rpartition(".")
            yield (
                f"{module}{inside.get(module, '')}.{leaf}",
                tensor.swapaxes(-1, -2) if is_transposed else tensor,
            )
            if plan.outline.is_tied and name == f"{plan.outline.head_table}.weight":
                yield f"{plan.outline.head}.weight", tensor


def _obstacle(model: TextModelConfig, base: SavedModel) -> str | None:
    """Return why PEFT would not compute on the base as training did, if it would not."""
    if (obstacle := common_obstacle(model, base, "PEFT")) or not isinstance(base, BuiltInModel):
        return obstacle
    plan = model.adapter_plan() if isinstance(model, DecoderConfig) else None
    assert plan is not None
    if base.needs_mlx_lm:
        return f"The adapter's base, {base.path}, is in MLX's format, which PEFT does not read."
    if base.scheme:
        quantized, is_nf4 = base.quantized_names(), isinstance(base.scheme, Nf4)
        start = f"The adapter's base, {base.path}, has"
        replaced = [*plan.whole, *(f"{table}.weight" for table in plan.rows)]
        if name := next((name for name in replaced if name in quantized), None):
            return f"{start} `{name}` quantized, which PEFT then cannot replace by what was trained."
        if is_nf4 and any(len(plan.outline.parameters[name].shape) == 3 for name in quantized):
            return f"{start} its experts in NF4, which Transformers 5 does not read."
    return None


def _write_base(job: Export, base: SavedModel, folder: Path) -> None:
    """Write the base dense, with the values that it had in training."""
    own = replace(job, saved=base, out=job.out / OWN_BASE, ema=False)
    if not isinstance(base, CheckpointModel):  # A run has been counted.
        check_disk(own, is_adapter=False)
    write_folder(folder, own, frozen_by=job.saved.config)


def _loader_settings(model: TextModelConfig, base: SavedModel, has_images: bool) -> dict[str, Any]:
    """Return the settings by which PEFT's `Auto` classes build the model that was trained.

    For the task `CAUSAL_LM`, they would build only the text part of an image-and-text model, or refuse it.
    """
    name = "AutoModelForImageTextToText" if has_images else "AutoModelForCausalLM"
    if model.type == "transformers":
        name = transformers_plugin().auto_class_name(base, model.trust_code)
    if name == "AutoModelForCausalLM":
        return {"task_type": "CAUSAL_LM"}
    return {"task_type": None, "auto_mapping": {"base_model_class": name, "parent_library": "transformers"}}

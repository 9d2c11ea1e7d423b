"""Fills in what follows from `model.pretrained`, before a config is checked."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from unified_trainer.checkpoint.manifest import DamagedCheckpoint, read_manifest
from unified_trainer.checkpoint.run_folder import RunFolder
from unified_trainer.config.schema import RunConfig
from unified_trainer.data.corpus import is_image_folder
from unified_trainer.jobs.resolve.tokenizer import tokens_to_add, training_paths
from unified_trainer.model_io.loading import LoadOptions, open_model
from unified_trainer.models import TextModelConfig
from unified_trainer.models.lora import as_list
from unified_trainer.plugins.backends import all_backends
from unified_trainer.schema.section import refuse
from unified_trainer.schema.types import as_user_path
from unified_trainer.utils.errors import InputError

log = logging.getLogger(__name__)

LEARNING_RATE, LORA_LEARNING_RATE, STATE_LEARNING_RATE = 2e-5, 2e-4, 1e-2
_RATES_AFTER_TUNING = 1e-6, 1e-5, 1e-3
"""The same three for a loss on pairs or on samples, which the rates of supervised tuning would derail."""

_NOT_INHERITED = {"dropout", "revision", "trust_code"}
"""The fields that a new run chooses for itself."""
_OF_AN_ADAPTER = {"lora", "state_tuning", "frozen_dtype", "quantization"}
_CHAT_FIELDS = {"chat_template", "chat_template_kwargs"}
"""The fields that override a tokenizer's chat template. The model was trained with their values."""


class _Pretrained(NamedTuple):
    model: TextModelConfig
    tokenizer: str | None
    brings_adapter: bool
    run: RunConfig | None


def load_options_of(model: Mapping[str, Any]) -> LoadOptions:
    """Return the options for a `model` section, checked or not.

    Without a `type`, Transformers builds what no built-in model can.
    """
    revision, family = model.get("revision"), model.get("type")
    return LoadOptions(
        revision=revision if isinstance(revision, str) else None,
        in_transformers=None if family in (None, "custom") else family == "transformers",
        trust_code=model.get("trust_code") is True,
    )


def resolve_pretrained(values: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Return the raw values of a config, with defaults from the model at `path`."""
    given, named = values["model"], values.get("output_dir")
    output_dir = as_user_path(Path(named)) if isinstance(named, str | Path) else None
    known = _from_run(output_dir, path) or _from_model(path, _load_options(values, path), output_dir)
    saved, tokenizer, brings_adapter, run = known
    if (given.get("type") or saved.type) != saved.type:
        raise refuse(
            "model.type", f"is {given['type']}, but {path} is {saved.type}. Remove the type and sizes."
        )
    context, limit = given.get("context_length"), saved.context_length
    if saved.type == "transformers" and limit and isinstance(context, int) and context > limit:
        raise refuse("model.context_length", f"is {context}, but {path} has {limit} positions. Remove it.")
    drops_adapter = given.get("lora", {}) is None if saved.lora else _is_off(given.get("state_tuning", True))
    keeps_adapter = brings_adapter and not drops_adapter
    model = saved.model_dump(exclude=_NOT_INHERITED | (set() if keeps_adapter else _OF_AN_ADAPTER))
    if model.get("state_tuning"):
        model["state_tuning"] = (
            True  # The states are the adapter's, not those of the file that it began with.
        )
    model |= _rescaled(model, given.get("rope_scaling"))
    for name, value in given.items():
        if isinstance(value, Mapping) and model.get(name):
            model[name] = {**model[name], **value}
        elif value is not None or name in ("rope_scaling", "sliding_window", "logit_cap", "quantization"):
            model[name] = value
    if saved.add_tokens and (tokens_to_add(given) or not as_list(given.get("add_tokens"))):
        model["add_tokens"] = list(dict.fromkeys([*saved.add_tokens, *tokens_to_add(given)]))
    if keeps_adapter and saved.lora and isinstance(lora := given.get("lora"), Mapping):
        plain = saved.lora.in_plain_terms()
        if lora.get("alpha") == plain.alpha != saved.lora.alpha and "variant" not in lora:
            model["lora"]["variant"] = plain.variant  # That `alpha` stands for the adapter's rsLoRA.
    full, with_lora, with_state = LEARNING_RATE, LORA_LEARNING_RATE, STATE_LEARNING_RATE
    if _compares_replies(values.get("objective")):
        full, with_lora, with_state = _RATES_AFTER_TUNING
        if "balance_weight" in model and "balance_weight" not in given and model.get("experts"):
            model["balance_weight"] = 0.0
        if isinstance(model.get("lora"), Mapping) and "dropout" not in (given.get("lora") or {}):
            model["lora"] = {**model["lora"], "dropout": 0.0}
    without_lora = full if _is_off(model.get("state_tuning")) else with_state
    defaults: dict[str, dict[str, Any]] = {
        "data": ({"tokenizer": tokenizer} if tokenizer else {})
        | (run.data.model_dump(include=_CHAT_FIELDS, exclude_defaults=True) if run else {}),
        "optimizer": {"learning_rate": without_lora if model.get("lora") is None else with_lora},
    }
    filled = {**values, "model": model}
    for name, section in defaults.items():
        if isinstance(explicit := filled.get(name) or {}, Mapping):
            filled[name] = {**section, **explicit}
    if isinstance(filled["data"], Mapping) and "tokenizer" not in filled["data"] and saved.vocab_size != 256:
        problem = f"is missing: {path} has {saved.vocab_size:,} token ids and brings no tokenizer."
        fix = "Name its folder or Hub name."
        if saved.own_tokenizer:
            fix = f"If it has its family's own vocabulary, set it to {saved.own_tokenizer}."
        raise refuse("data.tokenizer", f"{problem} {fix}")
    return filled


def _is_off(raw: Any) -> bool:
    """Return whether a raw value is null, or false to the schema. An override gives it as a text."""
    with suppress(ValidationError):
        return not TypeAdapter(bool).validate_python(raw)
    return raw is None


def _compares_replies(objective: Any) -> bool:
    """Return whether a raw `objective` section is one on pairs or on prompts."""
    return isinstance(objective, Mapping) and (
        objective.get("type") in ("dpo", "grpo") or objective.get("takes") == "pairs"
    )


def _rescaled(saved: Mapping[str, Any], scaling: Any) -> dict[str, Any]:
    """Return the defaults for a `rope_scaling`. A new type replaces the old, and YaRN sets the context."""
    if not (isinstance(scaling, Mapping) and "rope_scaling" in saved):
        return {}
    before, original = saved["rope_scaling"] or {}, saved["context_length"]
    kind = scaling.get("type", before.get("type"))
    is_same_kind = kind == before.get("type")
    if kind != "yarn":
        return {} if is_same_kind else {"rope_scaling": None}
    if before:
        original = (
            round(original / before["factor"]) if before["type"] == "linear" else before["original_context"]
        )
    defaults = {} if is_same_kind else {"rope_scaling": {"original_context": original}}
    with suppress(KeyError, TypeError, ValueError, OverflowError):  # The schema refuses those values.
        if not is_same_kind or float(scaling["factor"]) != before["factor"]:
            longer = int(float(scaling["factor"]) * int(scaling.get("original_context", original)))
            return defaults | {"context_length": max(longer, original)}
    return defaults


def _load_options(values: Mapping[str, Any], path: Path) -> LoadOptions:
    """Return the options for the model. Without a `type`, the backend or the data may say who builds it."""
    options, data = load_options_of(values["model"]), values.get("data")
    if options.in_transformers is not None:
        return options
    backend = all_backends().get(str(values.get("backend")))
    if backend and not backend.runs_transformers:
        return replace(options, in_transformers=False)  # So that the refusal names what is not built in
    if isinstance(data, Mapping) and any(map(is_image_folder, training_paths(data))):
        log.info("The data has images, so Transformers builds the whole of %s.", path)
        return replace(options, in_transformers=True)
    return options


def _from_model(path: Path, options: LoadOptions, output_dir: Path | None) -> _Pretrained:
    if output_dir and (weights := next(output_dir.glob("*model*.safetensors"), None)):
        problem = f"holds a model, {weights}, which a run in that folder would hide."
        raise refuse("output_dir", f"{problem} Choose another.")
    try:
        saved = open_model(path, options)
        if not saved.is_custom:
            return _Pretrained(saved.config, saved.tokenizer, saved.config.has_adapter, saved.run)
    except InputError as error:
        raise refuse("model.pretrained", f"cannot be opened: {error}") from None
    # Its code is never taken over from it.
    problem = "holds a user's own model. Set `model.type: custom`, and name the code in `model.custom`."
    raise refuse("model.pretrained", problem)


def _from_run(output_dir: Path | None, path: Path) -> _Pretrained | None:
    """Return what a run that has started knows of its model, which then need not move along with it.

    The base of an adapter has to move along, but it may get another name.
    """
    if output_dir is None:
        return None
    folder = RunFolder(output_dir)
    for step in reversed(folder.saved_steps()):
        try:
            manifest = read_manifest(folder.checkpoint_path(step))
        except DamagedCheckpoint:
            continue  # `train` reports it.
        run, base = manifest.config, manifest.base
        if run is None or run.model.type == "custom" or (run.model.pretrained != path and not base):
            return None
        return _Pretrained(run.model, run.data.tokenizer, bool(base and base.brought_adapter), run)
    return None

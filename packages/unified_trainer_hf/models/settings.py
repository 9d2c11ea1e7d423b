"""Between Transformers' `config.json` and the settings of a built-in model."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from unified_trainer.models import GPT2Config, LlamaConfig
from unified_trainer.models.llama import RopeScaling
from unified_trainer.utils.errors import InputError

_LLAMA = {
    "vocab_size": "vocab_size",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "ffn_width": "intermediate_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "context_length": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
    "tie_embeddings": "tie_word_embeddings",
}
_GPT2 = {
    "vocab_size": "vocab_size",
    "layers": "n_layer",
    "width": "n_embd",
    "ffn_width": "n_inner",
    "heads": "n_head",
    "context_length": "n_positions",
    "norm_eps": "layer_norm_epsilon",
    "tie_embeddings": "tie_word_embeddings",
}
_ROPE = {
    "factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "original_context": "original_max_position_embeddings",
}
"""Our fields, each with Transformers' name."""

_CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
    "gpt2": {"n_positions": 1024, "vocab_size": 50257, "n_layer": 12, "n_embd": 768, "n_head": 12},
}
"""Those of Transformers' classes that are not ours."""
_IMPLEMENTED: dict[str, dict[str, tuple[Any, ...]]] = {
    "llama": {
        "hidden_act": ("silu", "swish"),
        "partial_rotary_factor": (1, None),
        "rope_interleaved": (False,),
        "rope_traditional": (False,),
        "is_causal": (True,),
        "attention_dropout": (0, None),
    },
    "gpt2": {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
}
"""Settings that we have no field for, and their values that our models compute."""


def is_built_in(settings: Mapping[str, Any]) -> bool:
    return str(settings.get("model_type")) in _CLASSES


def read_settings(given: Mapping[str, Any], where: object) -> LlamaConfig | GPT2Config:
    def lacking(name: str, value: Any) -> InputError:
        return InputError(
            f"{where} has `{name}`: {value!r}, which the built-in models do not implement. Set "
            "`model.type: transformers` to train it with that library's code, on torch or Lightning."
        )

    if not is_built_in(given):
        raise lacking("model_type", given.get("model_type"))
    kind = given["model_type"]
    rope_key = "rope_scaling" if given.get("rope_scaling") else "rope_parameters"
    rope = given.get(rope_key) or {}
    if not isinstance(rope, Mapping) or any(isinstance(one, Mapping) for one in rope.values()):
        raise lacking(rope_key, rope)
    if not isinstance(given.get("layer_types") or [], list):
        raise lacking("layer_types", given["layer_types"])
    values = {**_DEFAULTS[kind], **given, **rope}
    for name, implemented in _IMPLEMENTED["gpt2" if kind == "gpt2" else "llama"].items():
        if values.get(name, implemented[0]) not in implemented:
            raise lacking(name, values[name])
    names = _GPT2 if kind == "gpt2" else _names(kind)
    own = {ours: values[theirs] for ours, theirs in names.items() if values.get(theirs) is not None}
    if (scaling := rope.get("rope_type", rope.get("type", "default"))) not in ("default", "llama3", "linear"):
        raise lacking(f"{rope_key}.rope_type", scaling)
    if scaling != "default":
        factors = {ours: rope[theirs] for ours, theirs in _ROPE.items() if theirs in rope}
        original = _ROPE["original_context"]  # Transformers prefers the outer one.
        factors["original_context"] = given.get(original) or rope.get(original) or own.get("context_length")
        own["rope_scaling"] = {"type": scaling} | (
            factors if scaling == "llama3" else {"factor": rope.get("factor")}
        )
    if uneven := _uneven_window(values):
        raise lacking(uneven, values[uneven])
    try:
        return (
            GPT2Config.model_validate(own)
            if kind == "gpt2"
            else LlamaConfig.model_validate(own | {"variant": kind})
        )
    except ValidationError as error:
        first = error.errors()[0]
        field = str(first["loc"][0] if first["loc"] else first["ctx"]["field"])
        raise InputError(
            f"{where} has no usable `{names.get(field, field)}`: {first['msg'].rstrip('.')}. Correct it."
        ) from None


def _uneven_window(values: Mapping[str, Any]) -> str | None:
    """The setting by which only some layers have a sliding window."""
    layers = values.get("layer_types") or ()
    if values["model_type"] == "mistral":
        return "layer_types" if values["sliding_window"] and "full_attention" in layers else None
    if not (values["model_type"].startswith("qwen") and values.get("use_sliding_window")):
        return None
    first, count = values.get("max_window_layers", 28), values.get("num_hidden_layers")
    is_beyond = isinstance(first, int) and isinstance(count, int) and first >= count
    is_unused = "sliding_attention" not in layers if layers else is_beyond
    return None if is_unused else "use_sliding_window"


def _names(variant: str) -> dict[str, str]:
    return _LLAMA | {name: name for name in LlamaConfig.OPTIONS[variant]}


def write_settings(model: LlamaConfig | GPT2Config) -> dict[str, Any]:
    """With the older keys for RoPE, which every version of Transformers and mlx-lm reads."""
    kind = model.variant if model.type == "llama" else "gpt2"
    names = _GPT2 if kind == "gpt2" else _names(kind)
    settings = {"model_type": kind, "architectures": [_CLASSES[kind]]}
    settings |= {theirs: getattr(model, ours) for ours, theirs in names.items()}
    if model.type == "llama":
        return settings | {
            "hidden_act": "silu",
            "rope_scaling": model.rope_scaling and _rope(model.rope_scaling),
        }
    dropouts = {"embd_pdrop": model.dropout, "resid_pdrop": model.dropout, "attn_pdrop": 0.0}
    return settings | {"activation_function": "gelu_new", "n_ctx": model.context_length} | dropouts


def update_settings(original: Mapping[str, Any], model: LlamaConfig | GPT2Config) -> dict[str, Any]:
    """Return a base's `config.json` with the settings in which `model` differs from it.

    The older keys for RoPE and GPT-2's context are added where the base lacks them, since mlx-lm and
    Transformers 4 read only those.
    """
    before, after = write_settings(read_settings(original, "config.json")), write_settings(model)
    changed = {key: value for key, value in after.items() if key not in before or before[key] != value}
    settings = dict(original) | (after if "model_type" in changed else changed)
    if changed.keys() & {"model_type", "sliding_window"}:
        settings.pop("layer_types", None)  # It follows from these.
    if model.type == "gpt2":
        return settings | {"n_ctx": settings.get("n_ctx", model.context_length)}
    theta, scaling = after["rope_theta"], after["rope_scaling"]
    if changed.keys() & {"rope_theta", "rope_scaling", "max_position_embeddings"}:
        settings |= {"rope_theta": theta, "rope_scaling": scaling}
        if "rope_parameters" in settings:
            settings["rope_parameters"] = {"rope_type": "default", "rope_theta": theta} | (scaling or {})
        if scaling and (key := _ROPE["original_context"]) in settings.keys() & scaling.keys():
            settings[key] = scaling[key]
    elif original.get("rope_parameters") and not original.get("rope_scaling"):
        settings |= {"rope_theta": theta} | ({"rope_scaling": scaling} if scaling else {})
    return settings


def _rope(scaling: RopeScaling) -> dict[str, Any]:
    names = _ROPE if scaling.type == "llama3" else {"factor": "factor"}
    return {"rope_type": scaling.type} | {theirs: getattr(scaling, ours) for ours, theirs in names.items()}


def is_transposed(model: LlamaConfig | GPT2Config, name: str) -> bool:
    """Transformers keeps these matrices of GPT-2 in `Conv1D` modules, as [in, out]."""
    return model.type == "gpt2" and name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight"))

"""Tiny random models of each family in sizes that llama.cpp takes, saved without Transformers' code."""

import json

import numpy as np
from gguf import GGUFReader, GGUFValueType, GGUFWriter
from safetensors.numpy import save_file

from unified_trainer.jobs.export.export import export
from unified_trainer.models import FAMILIES
from unified_trainer.utils.dtypes import numpy_dtype
from unified_trainer_hf.models.tensor_names import TensorNames

IDS = np.random.RandomState(3).randint(256, size=24).astype(np.int32)

_SIZES = {"layers": 2, "width": 64, "heads": 4, "context_length": 64, "ffn_width": 96}
_LIKE_LLAMA = {"kv_heads": 2, "rope_theta": 200.0, "norm_eps": 1e-3}
_LLAMA3 = {"type": "llama3", "factor": 8.0, "original_context": 32}
_LINEAR = {"type": "linear", "factor": 3.0}
_YARN = {"type": "yarn", "factor": 4.0, "original_context": 16}
_ODD_YARN = _YARN | {"truncate": False, "beta_fast": 2.0, "beta_slow": 0.25, "attention_factor": 1.3}
_GRANITE = {"type": "granite", "embedding_multiplier": 3.0, "attention_multiplier": 0.2}
_GRANITE |= {"residual_multiplier": 0.4, "logits_scaling": 0.7}
_EXPERTS = {"experts": 4, "active_experts": 2, "expert_width": 32, "balance_weight": 0.0}
_GEMMA = {"head_size": 24, "sliding_window": 5, "local_rope_theta": 50.0, "full_layers": [1]}
_GEMMA4 = {**_GEMMA, "type": "gemma4", "global_head_size": 32, "layers": 4, "full_layers": [1, 3]}
_DELTA = {"head_size": 32, "full_layers": [1], "linear_heads": 6, "linear_key_heads": 2}
_GPT_OSS = {**_EXPERTS, "type": "gpt_oss", "head_size": 24, "sliding_window": 5}

MODELS = {
    "llama": {"type": "llama", "rope_scaling": _LLAMA3, "tie_embeddings": True},
    "biased": {"type": "llama", "rope_scaling": _LINEAR, "attention_bias": True, "mlp_bias": True},
    "odd-yarn": {"type": "llama", "rope_scaling": _ODD_YARN},
    "mistral": {"type": "llama", "variant": "mistral", "head_size": 8, "sliding_window": 64},
    "qwen2": {"type": "llama", "variant": "qwen2", "tie_embeddings": True},
    "qwen3": {"type": "llama", "variant": "qwen3", "head_size": 24}
    | {"rope_scaling": _YARN | {"attention_factor": 1.4}},
    "smollm3": {"type": "smollm3", "layers": 4},
    "gpt2": {"type": "gpt2"},
    "granite": {**_GRANITE, "rope_scaling": _YARN, "attention_bias": True, "mlp_bias": True},
    "granite4": {**_GRANITE, "variant": "granitemoehybrid", "tie_embeddings": True, "rope_scaling": _LLAMA3},
    "granite4-nope": {**_GRANITE, "variant": "granitemoehybrid", "rotary": False, "rope_theta": 10000.0},
    "gemma3": {**_GEMMA, "type": "gemma3", "query_scale": 7, "rope_scaling": _LINEAR, "logit_cap": 3.0},
    "gemma3-yarn": {**_GEMMA, "type": "gemma3", "rope_scaling": _YARN, "tie_embeddings": False},
    "gemma4": {**_GEMMA4, "shared_kv_layers": 2, "double_wide_mlp": True, "logit_cap": 3.0}
    | {"layer_input_width": 32, "layer_input_vocab_size": 260},
    "gemma4-moe": {**_GEMMA4, **_EXPERTS, "values_from_keys": True, "global_kv_heads": 1}
    | {"layers": 3, "full_layers": [0, 2], "rope_scaling": _LINEAR, "tie_embeddings": False},
    "qwen3-moe": {**_EXPERTS, "type": "qwen3_moe", "head_size": 24, "tie_embeddings": True},
    "qwen3.5": {**_DELTA, "type": "qwen3_5", "tie_embeddings": True},
    "qwen3.5-moe": {
        **_DELTA,
        **_EXPERTS,
        "type": "qwen3_5_moe",
        "rope_scaling": _YARN,
        "rotary_fraction": 0.5,
    },
    "gpt-oss": {**_GPT_OSS, "rope_scaling": _YARN},
    "gpt-oss-tied": {**_GPT_OSS, "attention_bias": False, "tie_embeddings": True, "layers": 3}
    | {"full_layers": [2]},
}
"""Each option that changes a file is in one of these. Their tokenizer is `bytes`."""


def config_of(name, **changes):
    fields = _SIZES | ({} if name == "gpt2" else _LIKE_LLAMA) | MODELS[name] | changes
    return FAMILIES[fields["type"]].model_validate(fields)


def save_model(name, folder, dtype="float32", **changes):
    """No bias is zero and no scale one. A matrix keeps the size of its input, so rounding does not grow."""
    model, random, tensors = config_of(name, **changes), np.random.RandomState(1), {}
    names = TensorNames.published(model, is_wrapped=False)
    for one in model.parameters():
        spread = one.shape[-1] ** -0.5 if one.role else 0.2
        tensor = random.normal(one.mean, spread, one.shape).astype(numpy_dtype(dtype))
        tensors |= {key: np.ascontiguousarray(part) for key, part in names.stored[one.name].parts(tensor)}
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(model.to_hf()))
    return folder


def to_gguf(model, name="model", **options):
    export(model, out := model.parent / f"{name}.gguf", format="gguf", **options)
    return out


def edited(source, target, metadata=(), tensors=lambda tensors: tensors):
    """Copy a file through the `gguf` package alone. None removes a key. `tensors` changes (data, type)s."""
    reader = GGUFReader(source)
    values = {key: (one.contents(), *one.types) for key, one in reader.fields.items() if "GGUF." not in key}
    for key, value in dict(metadata).items():
        kind = GGUFValueType.UINT32 if type(value) is int else value is None or GGUFValueType.get_type(value)
        values[key] = (value, kind)
    writer = GGUFWriter(target, values.pop("general.architecture")[0])
    for key, (value, *kinds) in values.items():
        if value is not None:
            writer.add_key_value(key, value, *kinds)
    for name, (data, kind) in tensors({x.name: (x.data, x.tensor_type) for x in reader.tensors}).items():
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target

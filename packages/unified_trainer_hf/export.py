"""`export --format hf`: a folder for Transformers' `from_pretrained`. Writing it needs no Transformers."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unified_trainer.checkpoint.folder import Checkpoint, save_tensors
from unified_trainer.engine.protocol import Array
from unified_trainer.models import GPT2Config, LlamaConfig

# Transformers keeps these matrices of GPT-2 in `Conv1D` modules, as [in, out].
_CONV1D = ("c_attn.weight", "c_proj.weight", "c_fc.weight")


def write_folder(folder: Path, checkpoint: Checkpoint, weights: Mapping[str, Array]) -> None:
    dtype = next(iter(weights.values())).dtype.name
    model = checkpoint.config.model
    assert model.type != "rwkv7" and model.type != "custom"
    files = checkpoint.tokenizer_files()
    config = transformers_config(model) | {"dtype": dtype} | _special_ids(files)
    for name, text in {"config.json": json.dumps(config, indent=2), **files}.items():
        (folder / name).write_text(text, encoding="utf-8")
    tensors = {name: tensor.T if name.endswith(_CONV1D) else tensor for name, tensor in weights.items()}
    save_tensors(folder / "model.safetensors", tensors)


def _special_ids(files: Mapping[str, str]) -> dict[str, int | None]:
    """Left out, they would default to ids that are ordinary tokens here, or outside the vocabulary."""
    names, added = (
        json.loads(files["tokenizer_config.json"]),
        json.loads(files["tokenizer.json"])["added_tokens"],
    )
    ids = {token["content"]: token["id"] for token in added}
    return {f"{name}_id": ids.get(str(names.get(name))) for name in ("bos_token", "eos_token", "pad_token")}


def transformers_config(model: LlamaConfig | GPT2Config) -> dict[str, Any]:
    common = {
        "vocab_size": model.vocab_size,
        "tie_word_embeddings": model.tie_embeddings,
    }
    match model:
        case LlamaConfig():
            return common | {
                "model_type": "llama",
                "architectures": ["LlamaForCausalLM"],
                "num_hidden_layers": model.layers,
                "hidden_size": model.width,
                "intermediate_size": model.ffn_width,
                "num_attention_heads": model.heads,
                "num_key_value_heads": model.kv_heads,
                "max_position_embeddings": model.context_length,
                "rms_norm_eps": model.norm_eps,
                "rope_theta": model.rope_theta,
                "hidden_act": "silu",
            }
        case GPT2Config():
            return common | {
                "model_type": "gpt2",
                "architectures": ["GPT2LMHeadModel"],
                "n_layer": model.layers,
                "n_embd": model.width,
                "n_inner": model.ffn_width,
                "n_head": model.heads,
                "n_positions": model.context_length,
                "layer_norm_epsilon": model.norm_eps,
                "activation_function": "gelu_new",
                "embd_pdrop": model.dropout,
                "resid_pdrop": model.dropout,
                "attn_pdrop": 0.0,
            }

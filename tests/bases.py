"""Tiny random models that Transformers builds and saves, and runs that start from them."""

import copy
import itertools
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from reference import logits_and_loss
from support import Runs
from toy_tokenizer import CHATML, byte_pairs
from unified_trainer import load_config
from unified_trainer.data.order import Position
from unified_trainer.engine.recipe import INFERENCE
from unified_trainer.jobs.data.opening import open_data
from unified_trainer.jobs.model_loading import language_engine, load_engine, load_language_model
from unified_trainer.model_io.loading import open_model
from unified_trainer.plugins.backends import find_backend

VOCABULARY = 320
"""More than the tokenizer's ids, as in most published models."""
IDS = np.random.RandomState(3).randint(290, size=(2, 24)).astype(np.int32)

_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "max_position_embeddings": 64}
_COMMON |= {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4}
_GATED = {"intermediate_size": 48, "num_key_value_heads": 2, "rms_norm_eps": 1e-3}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0}
_LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
_LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}
_NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}

BASES = {
    "llama": ("llama", torch.bfloat16, {**_GATED, "rope_parameters": _LLAMA3, "tie_word_embeddings": True}),
    "biased": (
        "llama",
        torch.float32,
        {**_GATED, "rope_parameters": _LINEAR, "attention_bias": True, "mlp_bias": True},
    ),
    "mistral": ("mistral", torch.float16, {**_GATED, "sliding_window": 5, "head_dim": 6}),
    "qwen2": ("qwen2", torch.float32, {**_GATED, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", torch.bfloat16, {**_GATED, "head_dim": 12}),
    "smollm3": ("smollm3", torch.bfloat16, {**_GATED, "no_rope_layers": [1, 0], "pad_token_id": None}),
    "gpt2": ("gpt2", torch.float32, _NO_DROPOUT),
    "gpt2-untied": ("gpt2", torch.bfloat16, {**_NO_DROPOUT, "tie_word_embeddings": False, "n_inner": 40}),
}
"""All are in shards. `gpt2` is saved without its head, so its names lack `transformer.`."""

_PLAIN = {**_GATED, "pad_token_id": None}  # Transformers gives the padding's embedding no gradient.
_GRANITE = {**_PLAIN, "embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.4}
_GRANITE |= {"logits_scaling": 0.7}
_YARN = {"rope_type": "yarn", "rope_theta": 200.0, "factor": 4.0, "original_max_position_embeddings": 16}
_EXPERTS = {"num_experts": 4, "moe_intermediate_size": 16, "router_aux_loss_coef": 0.0}
_WINDOWS = {
    **_PLAIN,
    "head_dim": 12,
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
}
_GEMMA3 = {**_WINDOWS, "query_pre_attn_scalar": 7, "hidden_size": 64}  # mlx-lm rounds its root to bf16.
_GEMMA3["rope_parameters"] = {"full_attention": _LINEAR, "sliding_attention": {"rope_theta": 50.0}}
_GEMMA4 = {**_WINDOWS, "global_head_dim": 16, "final_logit_softcapping": 3.0}
_GEMMA4 |= {"pad_token_id": VOCABULARY - 1}
_GEMMA4 |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY}
_SHARING = {"num_hidden_layers": 4, "layer_types": 2 * _WINDOWS["layer_types"], "num_kv_shared_layers": 2}
_SIDE_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
_SIDE_EXPERTS |= {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
_DELTA = {**_PLAIN, "head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
_DELTA |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
_DELTA_MOE = {**_DELTA, **_EXPERTS, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 24}
_ATTENTION_ONLY = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "num_experts_per_tok": 0}
_ATTENTION_ONLY |= {"position_embedding_type": "rope", "shared_intermediate_size": 40, "mamba_n_heads": 4}

NEWER_BASES = {
    "granite": ("granite", torch.bfloat16, {**_GRANITE, "rope_parameters": _YARN, "mlp_bias": True}),
    "granite4": (
        "granitemoehybrid",
        torch.bfloat16,
        {**_GRANITE, **_ATTENTION_ONLY, "tie_word_embeddings": True},
    ),
    "gemma3": ("gemma3_text", torch.bfloat16, _GEMMA3),
    "gemma4": ("gemma4_text", torch.bfloat16, {**_GEMMA4, **_SHARING, "use_double_wide_mlp": True}),
    "gemma4-moe": ("gemma4_text", torch.float32, {**_GEMMA4, **_SIDE_EXPERTS}),
    "qwen3-moe": (
        "qwen3_moe",
        torch.bfloat16,
        {**_PLAIN, **_EXPERTS, "num_experts_per_tok": 2, "mlp_only_layers": [0]},
    ),
    "qwen3.5": ("qwen3_5_text", torch.bfloat16, {**_DELTA, "tie_word_embeddings": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", torch.bfloat16, _DELTA_MOE),
    "gpt-oss": (
        "gpt_oss",
        torch.bfloat16,
        {**_WINDOWS, "num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.0}
        | {"swiglu_limit": 1.5, "rope_parameters": _YARN | {"truncate": False}},
    ),
}
"""The families with layers that Llama lacks, each with the options that its published models use."""

_SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 4}
WITH_IMAGES = {
    "gemma3+images": ("gemma3", {**_SIGLIP, "image_size": 16, "patch_size": 4}),
    "gemma4+images": (
        "gemma4",
        {
            **_SIGLIP,
            "num_key_value_heads": 2,
            "head_dim": 8,
            "position_embedding_size": 4,
            "use_clipped_linears": True,
        },
    ),
    "qwen3.5+images": ("qwen3_5", _QWEN_VISION),
    "qwen3.5-moe+images": ("qwen3_5_moe", _QWEN_VISION),
}
"""The type and the image encoder of a model around each of those text models."""


def enliven(parameters, seed=0):
    """No bias stays zero and no scale one."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in parameters:
        mean = float((parameter == 1).all())
        parameter.data.normal_(mean, 0.2, generator=generator)


def save_base(name, folder, **changes):
    kind, dtype, settings = (BASES | NEWER_BASES)[name.removesuffix("+images")]
    config = AutoConfig.for_model(kind, **copy.deepcopy(_COMMON | settings | changes))
    if name in WITH_IMAGES:
        kind, vision = WITH_IMAGES[name]
        parts = {
            "text_config": config,
            "vision_config": vision,
            "tie_word_embeddings": config.tie_word_embeddings,
        }
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(kind, **parts))
    else:
        model = AutoModelForCausalLM.from_config(config)
    enliven([*model.parameters(), *(x for key, x in model.named_buffers() if key.endswith("layer_scalar"))])
    for key, parameter in model.named_parameters():
        if name.startswith("gemma4") and key.endswith("k_norm.weight"):
            parameter.data /= 4  # Its scores are not scaled, and such sharp attention would magnify rounding.
    model.generation_config.eos_token_id = [1, 4]
    (model.transformer if name == "gpt2" else model).to(dtype).save_pretrained(folder, max_shard_size="30KB")
    byte_pairs().save_pretrained(folder)


def save_published(kind, folder, **sizes):
    """A `llama` or `qwen3_moe` in bf16, spelt as Transformers 4 wrote most of the Hub's models."""
    settings = {"model_type": kind, **_COMMON, **_GATED, "rope_theta": 100, "rope_scaling": None}
    settings |= {"torch_dtype": "bfloat16", "tie_word_embeddings": False, "transformers_version": "4.51.0"}
    if kind == "qwen3_moe":
        settings |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "head_dim": 8}
        settings |= {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
    settings |= {"unknown_to_transformers": {"kept": True}, **sizes}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings))
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    enliven(model.parameters())
    model.save_pretrained(folder)
    tokenizer = byte_pairs().backend_tokenizer
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    tokenizer.model.save(str(folder))
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "</s>"}
    names |= {"additional_special_tokens": ["<s>", "</s>"]}
    for name, content in {
        "config": settings | {"architectures": [type(model).__name__]},
        "generation_config": {"_from_model_config": True, "eos_token_id": 1},
        "tokenizer_config": names | {"tokenizer_class": "GPT2Tokenizer", "chat_template": CHATML},
        "special_tokens_map": names,
        "preprocessor_config": {"size": 8},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    (folder / "tokenizer.model").write_bytes(bytes(range(256)))  # Only other tools read it.
    return folder


@dataclass
class Bases:
    """Each is built when it is first asked for."""

    folder: Path

    def __getitem__(self, name):
        if not (self.folder / name).exists():
            save_base(name, self.folder / name)
        return self.folder / name

    def copy(self, name, to, **settings):
        edit_json(shutil.copytree(self[name], to) / "config.json", **settings)
        return to


def edit_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def in_transformers(folder, loader=AutoModelForCausalLM):
    model, report = loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    return model


def their_logits(model, ids=IDS):
    with torch.no_grad():
        return model.eval()(torch.from_numpy(ids).long()).logits.numpy()


def trainable_engine(folder, backend):
    """An engine in which all weights have gradients. One that is only evaluated freezes narrow matrices."""
    saved = open_model(folder)
    engine = language_engine(saved.config, find_backend(backend), saved, *INFERENCE)
    load_language_model(engine, saved.config, saved)
    return engine


def our_logits(model, backend="torch", ids=IDS, options=None):
    return load_engine(open_model(model, options), backend, ema=False).logits(ids)


class FineTunes(Runs):
    """The sizes follow from `model.pretrained`."""

    def arguments(self, name, *overrides):
        config, *others = super().arguments(name, *overrides)
        Path(config).write_text(
            "data: {seq_len: 16}\n"
            "optimizer: {learning_rate: 1e-2, warmup_steps: 0, schedule: constant}\n"
            "training: {max_steps: 6, batch_size: 2, log_interval: 1, precision: fp32}\n"
        )
        # MLX would spend seconds in a C++ compiler.
        return [config, *["training.jit_compile=false"] * ("backend=mlx" in others), *others]

    def plain_steps(self, name, model):
        """The losses and gradient norms as torch's AdamW trains `model`. Only the rows are ours."""
        config = load_config(self.folder / name / "config.yaml")
        trained = [one for one in model.parameters() if one.requires_grad]
        optimizer, steps = torch.optim.AdamW(trained, config.optimizer.learning_rate, weight_decay=0), []
        for draw in itertools.islice(
            open_data(config).feed.step_batches(Position()), config.training.max_steps
        ):
            _, loss = logits_and_loss(model, *draw.micro_batches)
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(trained, config.optimizer.max_grad_norm)
            optimizer.step()
            optimizer.zero_grad()
            steps.append((loss.item(), norm.item()))
        return np.transpose(steps)

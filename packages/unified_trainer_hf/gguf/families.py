"""The architecture in llama.cpp of each built-in family, with what it hard-codes."""

import logging
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from unified_trainer.models.families.gemma3 import Gemma3Config
from unified_trainer.models.families.gemma4 import Gemma4Config
from unified_trainer.models.families.gpt2 import GPT2Config
from unified_trainer.models.families.gpt_oss import GptOssConfig
from unified_trainer.models.families.granite import GraniteConfig
from unified_trainer.models.families.llama import LlamaConfig
from unified_trainer.models.families.qwen3_5 import Qwen35Config, Qwen35MoeConfig
from unified_trainer.models.families.qwen3_moe import Qwen3MoeConfig
from unified_trainer.models.families.smollm3 import SmolLM3Config
from unified_trainer.models.family import DecoderConfig
from unified_trainer.models.outline import block_of
from unified_trainer.models.rope import Rope
from unified_trainer_hf.gguf.architecture import (
    KEY_SIZE,
    KV_HEADS,
    VALUE_SIZE,
    WINDOW,
    Architecture,
    Fields,
    every,
    full_interval,
    read_full_layers,
)
from unified_trainer_hf.gguf.placement import Placement, Regroup, ValueChange, plus_one
from unified_trainer_hf.gguf.rope import StoredRope, stored_rope
from unified_trainer_hf.gguf.settings import Settings, Unwritable

log = logging.getLogger("unified_trainer.hf")

_PATTERN = "attention.sliding_window_pattern"
_FFN, _SHARED_FFN = "feed_forward_length", "expert_shared_feed_forward_length"
_EXPERTS = {
    "experts": "expert_count",
    "active_experts": "expert_used_count",
    "expert_width": "expert_feed_forward_length",
}
_NO_BALANCING = {"balance_weight": 0.0}
"""A GGUF base trains without the load-balancing loss, as one whose `config.json` does not ask for it."""


class Llama(Architecture):
    name, family = "llama", LlamaConfig
    fixed: ClassVar = {}
    rotates_neighbours = takes_divisors = True

    def read(self, settings: Settings) -> Fields:
        biases = {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}
        return super().read(settings) | {field: x in settings.file.tensors for field, x in biases.items()}


class Qwen2(Architecture):
    name, family, variant = "qwen2", LlamaConfig, "qwen2"

    def check(self, model: LlamaConfig) -> None:
        super().check(model)
        if model.heads * model.head_size != model.width:
            raise Unwritable("head_size", "always has `width` over `heads` for this family")


class Qwen3(Architecture):
    name, family, variant = "qwen3", LlamaConfig, "qwen3"


class SmolLM3(Architecture):
    name, family = "smollm3", SmolLM3Config
    rotates_neighbours = True

    def check(self, model: SmolLM3Config) -> None:
        super().check(model)
        if [x for x in range(model.layers) if not model.attention(x).rope] != every(4, model.layers):
            raise Unwritable("nope_layers", "leaves the rotary positions out of every fourth block")


class Granite(Llama):
    name, family = "granite", GraniteConfig  # type: ignore[assignment]
    tensors: ClassVar = {
        **Architecture.tensors,
        "shared_mlp.input_linear": "ffn_gate ffn_up",
        "shared_mlp.output_linear": "ffn_down",
    }
    numbers: ClassVar = {**Architecture.numbers, "logits_scaling": "logit_scale"}
    harmless: ClassVar = {**Architecture.harmless, "ssm.*": None}
    _multipliers: ClassVar = {
        "embedding_multiplier": "embedding_scale",
        "attention_multiplier": "attention.scale",
        "residual_multiplier": "residual_scale",
    }
    _ROTARY, _GRANITE_4 = "rope.scaling.finetuned", "granitemoehybrid"

    def write(self, model: GraniteConfig) -> dict[str, Any]:
        multipliers = {key: float(getattr(model, field)) for field, key in self._multipliers.items()}
        shared = {_SHARED_FFN: model.ffn_width} if model.variant == self._GRANITE_4 else {}
        return super().write(model) | multipliers | shared | {self._ROTARY: model.rotary}

    def read(self, settings: Settings) -> Fields:
        """Return the fields. Granite 4 is told by the width of its shared MLP, as converters write it."""
        fields = super().read(settings)
        fields |= {field: x for field, key in self._multipliers.items() if (x := settings.number(key, 0))}
        if settings.raw(_SHARED_FFN, 0) and not fields["mlp_bias"]:
            fields["variant"] = self._GRANITE_4
        if settings.raw(self._ROTARY, True):
            return fields
        fields = {field: value for field, value in fields.items() if "rope" not in field}
        return fields | {"variant": self._GRANITE_4, "rotary": False}


class GPT2(Architecture):
    name, family = "gpt2", GPT2Config
    numbers: ClassVar = {"norm_eps": "attention.layer_norm_epsilon"}
    tensors: ClassVar = {
        "wte": "token_embd",
        "wpe": "position_embd",
        "ln_f": "output_norm",
        "lm_head": "output",
        "ln_1": "attn_norm",
        "attn.c_attn": "attn_qkv",
        "attn.c_proj": "attn_output",
        "ln_2": "ffn_norm",
        "mlp.c_fc": "ffn_up",
        "mlp.c_proj": "ffn_down",
    }

    def check(self, model: GPT2Config) -> None:
        """Refuse nothing, since llama.cpp can follow every setting of this family."""

    def stored_rope(self, model: GPT2Config) -> StoredRope:
        return StoredRope({}, None, None)

    def write_attention(self, model: GPT2Config) -> dict[str, Any]:
        return {}

    def read_attention(self, settings: Settings, fields: Fields) -> Fields:
        settings.expect(KV_HEADS, fields["heads"])
        return {}


class _Gemma(Architecture):
    sizes: ClassVar = {**Architecture.sizes, "sliding_window": WINDOW}
    tensors: ClassVar = {
        **Architecture.tensors,
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
    has_local_rope = True
    default_cap: ClassVar = 0.0
    _CAP, _LOCAL_THETA = "final_logit_softcapping", "rope.freq_base_swa"

    def write(self, model: Any) -> dict[str, Any]:
        own = {self._CAP: float(model.logit_cap or 0), self._LOCAL_THETA: float(model.local_rope_theta)}
        return super().write(model) | own

    def read(self, settings: Settings) -> Fields:
        fields = super().read(settings)
        return fields | {
            "logit_cap": settings.number(self._CAP, self.default_cap) or None,
            "local_rope_theta": settings.number(self._LOCAL_THETA, 10000.0),
        }


class Gemma3(_Gemma):
    name, family = "gemma3", Gemma3Config

    @staticmethod
    def _query_scale(layers: int, width: int, heads: int, head_size: int) -> int:
        """Return the `query_scale` that llama.cpp assumes. It tells Gemma 3 27B by its 62 blocks."""
        return width // max(heads, 1) if layers == 62 else head_size

    def write(self, model: Gemma3Config) -> dict[str, Any]:
        return super().write(model) | {_PATTERN: full_interval(model)}

    def read(self, settings: Settings) -> Fields:
        fields = super().read(settings)
        return fields | {
            "full_layers": read_full_layers(settings, _PATTERN, fields["layers"], 6),
            "query_scale": self._query_scale(*(fields[x] for x in ("layers", "width", "heads", "head_size"))),
        }

    def place(self, model: Gemma3Config, layer: str, plain: Placement) -> Placement:
        """Fold another `query_scale` into the norm of the queries."""
        if layer == "self_attn.q_norm":
            theirs = self._query_scale(model.layers, model.width, model.heads, model.head_size)
            return replace(plain, values=plus_one((theirs / model.query_scale) ** 0.5))
        return replace(plain, values=plus_one()) if layer.endswith("norm") else plain


class Gemma4(_Gemma):
    name, family = "gemma4", Gemma4Config
    sizes: ClassVar = {**_Gemma.sizes, "layer_input_width": "embedding_length_per_layer_input"}
    tensors: ClassVar = {
        **_Gemma.tensors,
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "layer_scalar": "layer_output_scale.weight",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_up_proj": "ffn_gate_up_exps",
        "experts.down_proj": "ffn_down_exps",
    }
    harmless: ClassVar = {**Architecture.harmless, "expert_*_length": None, "expert_used_count": None}
    takes_divisors = True
    default_cap = 30.0
    _SHARED = "attention.shared_kv_layers"
    _LOCAL_SIZES = (f"{KEY_SIZE}_swa", f"{VALUE_SIZE}_swa", "rope.dimension_count_swa")

    def as_stored(self, model: Gemma4Config) -> Gemma4Config:
        return model.model_copy(update={"layer_input_vocab_size": None})  # No token has the further rows.

    def check(self, model: Gemma4Config) -> None:
        super().check(model)
        if not self._shares_alike(model):
            instead = (
                "takes shared keys from the last two blocks that have some: a sliding one, then a full one"
            )
            raise Unwritable("shared_kv_layers", instead)

    def check_read(self, model: Gemma4Config, settings: Settings) -> None:
        if not self._shares_alike(model):
            raise settings.not_computed(self._SHARED)

    @staticmethod
    def _shares_alike(model: Gemma4Config) -> bool:
        own = model.layers - model.shared_kv_layers
        kinds = {model.is_full(index) for index in range(own, model.layers)}
        return not kinds or (own > 1 and all(model.is_full(own - 2 + kind) == kind for kind in kinds))

    def rope(self, model: Gemma4Config) -> Rope:
        return Rope(model.global_head_size, model.rope_theta, model.rope_scaling, model.rotary_fraction)

    def stored_rope(self, model: Gemma4Config) -> StoredRope:
        return stored_rope(self.rope(model), takes_divisors=True, has_local=True)  # It needs the divisors.

    def read_rotating(self, settings: Settings, fraction: float) -> Fields:
        return {"rotary_fraction": fraction}

    def write(self, model: Gemma4Config) -> dict[str, Any]:
        blocks = range(model.layers)
        settings = super().write(model) | dict.fromkeys(self._LOCAL_SIZES, model.head_size)
        settings |= dict.fromkeys((KEY_SIZE, VALUE_SIZE), model.global_head_size)
        if model.experts:
            settings |= {key: getattr(model, field) for field, key in _EXPERTS.items()}
        return settings | {
            _PATTERN: [not model.is_full(index) for index in blocks],
            KV_HEADS: [model.attention(index).kv_heads for index in blocks],
            _FFN: [model.mlp_width(index) for index in blocks],
            self._SHARED: model.shared_kv_layers,
        }

    def read_attention(self, settings: Settings, fields: Fields) -> Fields:
        layers, size, local = fields["layers"], settings.size(KEY_SIZE), settings.size(self._LOCAL_SIZES[0])
        settings.expect(VALUE_SIZE, size)
        for key in self._LOCAL_SIZES:
            settings.expect(key, local)
        full = read_full_layers(settings, _PATTERN, layers, 6)
        if layers - 1 not in full:
            raise settings.not_computed(_PATTERN)
        heads = settings.sizes(KV_HEADS, layers)
        local_heads = next((count for index, count in enumerate(heads) if index not in full), heads[-1])
        if heads != [heads[-1] if index in full else local_heads for index in range(layers)]:
            raise settings.not_computed(KV_HEADS)
        return self.read_rope(settings, size) | {
            "head_size": local,
            "global_head_size": size,
            "kv_heads": local_heads,
            "global_kv_heads": heads[-1],
            "full_layers": full,
            "values_from_keys": f"blk.{full[0]}.attn_v.weight" not in settings.file.tensors,
            "shared_kv_layers": settings.size(self._SHARED, 0),
        }

    def read_ffn(self, settings: Settings, fields: Fields) -> Fields:
        widths, shared = settings.sizes(_FFN, fields["layers"]), settings.size(self._SHARED, 0)
        is_double = widths[-1] != widths[0]
        if widths != [widths[0]] * (len(widths) - shared) + [widths[0] * (1 + is_double)] * shared:
            raise settings.not_computed(_FFN)
        own = {"ffn_width": widths[0], "double_wide_mlp": is_double}
        if not settings.size(_EXPERTS["experts"], 0):
            return own
        return own | {field: settings.size(key) for field, key in _EXPERTS.items()} | _NO_BALANCING

    def is_unused(self, model: Gemma4Config, name: str) -> bool:
        """Also allow keys and values in the blocks that share earlier ones, as published files have them."""
        block = block_of(name)
        shares = block is not None and model.layers - model.shared_kv_layers <= block[1] < model.layers
        is_spare = shares and name.split(".")[2] in ("attn_k", "attn_v", "attn_k_norm")
        return is_spare or super().is_unused(model, name)


class _Experts(Architecture):
    sizes: ClassVar = {**Architecture.sizes, **_EXPERTS}

    def read(self, settings: Settings) -> Fields:
        return super().read(settings) | _NO_BALANCING


class Qwen3Moe(_Experts):
    name, family = "qwen3moe", Qwen3MoeConfig
    fixed: ClassVar = {**Architecture.fixed, "normalize_top_k": True}

    def check(self, model: Qwen3MoeConfig) -> None:
        super().check(model)
        if model.dense_layers:
            raise Unwritable("dense_layers", "has experts in every block")


class GptOss(_Experts):
    name, family = "gpt-oss", GptOssConfig
    sizes: ClassVar = {**_Experts.sizes, "sliding_window": WINDOW}
    fixed: ClassVar = {"swiglu_limit": 7.0}
    tensors: ClassVar = {
        **Architecture.tensors,
        "post_attention_layernorm": "post_attention_norm",
        "self_attn.sinks": "attn_sinks.weight",
        "mlp.router": "ffn_gate_inp",
    }

    def nearest(self, model: GptOssConfig) -> GptOssConfig:
        scaling = model.rope_scaling
        if not scaling or scaling.type != "yarn" or scaling.truncate:
            return model
        log.warning(
            "llama.cpp rounds the ends of YaRN's ramp in every gpt-oss, the published ones too, so its "
            "log-probabilities drift from the run's as a text grows. `--verify` measures that. A run with "
            "`model.rope_scaling.truncate: true`, or on a GGUF base, trains what llama.cpp computes."
        )
        return model.model_copy(update={"rope_scaling": scaling.model_copy(update={"truncate": True})})

    def as_stored(self, model: GptOssConfig) -> GptOssConfig:
        return model.model_copy(update={"attention_bias": True, "tie_embeddings": False})

    def write(self, model: GptOssConfig) -> dict[str, Any]:
        return super().write(model) | {_PATTERN: full_interval(model), _FFN: model.expert_width}

    def read(self, settings: Settings) -> Fields:
        fields = super().read(settings)
        settings.expect("rope.freq_base_swa", fields["rope_theta"])
        return fields | {"full_layers": read_full_layers(settings, _PATTERN, fields["layers"], 2)}

    def place(self, model: GptOssConfig, layer: str, plain: Placement) -> Placement:
        """Take apart the rows of the gate and of the other factor, which alternate."""
        return replace(plain, rows=Regroup(model.expert_width, 2)) if layer.endswith("up_proj") else plain


class Qwen35(Architecture):
    name, family = "qwen35", Qwen35Config
    sizes: ClassVar = {
        **Architecture.sizes,
        "conv_size": "ssm.conv_kernel",
        "linear_key_size": "ssm.state_size",
        "linear_key_heads": "ssm.group_count",
        "linear_heads": "ssm.time_step_rank",
    }
    tensors: ClassVar = {
        **Architecture.tensors,
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
        "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
        "mlp.shared_expert.up_proj": "ffn_up_shexp",
        "mlp.shared_expert.down_proj": "ffn_down_shexp",
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    }
    _INTERVAL, _INNER, _SECTIONS = "full_attention_interval", "ssm.inner_size", "rope.dimension_sections"
    _DECAY = ValueChange(lambda logs: -np.exp(logs), lambda rates: np.log(-rates))

    def check(self, model: Any) -> None:
        super().check(model)
        if model.linear_head_size != model.linear_key_size:
            raise Unwritable("linear_head_size", "always has `linear_key_size` for it")

    def rope(self, model: Any) -> Rope:
        return model.attention(0).rope

    def write(self, model: Any) -> dict[str, Any]:
        """Return the settings. Rotary pairs go to an image's three axes in turn, which a text ignores."""
        pairs = self.rope(model).size // 2
        return super().write(model) | {
            self._INTERVAL: full_interval(model),
            self._INNER: model.linear_heads * model.linear_head_size,
            self._SECTIONS: [*(len(range(axis, pairs, 3)) for axis in range(3)), 0],
        }

    def read(self, settings: Settings) -> Fields:
        """Leave out the last blocks, if they only predict further tokens."""
        fields = super().read(settings)
        settings.expect(self._INNER, fields["linear_heads"] * fields["linear_key_size"])
        full = read_full_layers(settings, self._INTERVAL, fields["layers"], 4)
        if settings.has(listed := "attention.recurrent_layers"):
            full = read_full_layers(settings, listed, fields["layers"], 4)
        layers = fields["layers"] - settings.size("nextn_predict_layers", 0)
        return fields | {
            "layers": layers,
            "full_layers": [index for index in full if index < layers],
            "linear_head_size": fields["linear_key_size"],
        }

    def read_rope(self, settings: Settings, size: int) -> Fields:
        rotating, sections = settings.size("rope.dimension_count", size), settings.sizes(self._SECTIONS, 4)
        places = (pair % max(sum(sections), 1) for pair in range(rotating // 2))
        if any(place // 3 >= sections[place % 3] for place in places):  # Such a pair would not rotate.
            raise settings.not_computed(self._SECTIONS)
        return super().read_rope(settings, rotating) | {"rotary_fraction": rotating / max(size, 1)}

    def place(self, model: Any, layer: str, plain: Placement) -> Placement:
        """Sort the heads of values by their place in a group, where we sort them by their head of keys."""
        heads = Regroup(model.linear_key_heads, model.linear_heads // model.linear_key_heads)
        values = heads._replace(run=model.linear_head_size)
        after_keys = values._replace(start=2 * model.linear_key_heads * model.linear_key_size)
        changes: dict[str, dict[str, Any]] = {
            "linear_attn.in_proj_qkv": {"rows": after_keys},
            "linear_attn.conv1d": {"rows": after_keys, "is_squeezed": True},
            "linear_attn.in_proj_z": {"rows": values},
            "linear_attn.in_proj_b": {"rows": heads},
            "linear_attn.in_proj_a": {"rows": heads},
            "linear_attn.dt_bias": {"rows": heads},
            "linear_attn.A_log": {"rows": heads, "values": self._DECAY},
            "linear_attn.norm": {},
            "linear_attn.out_proj": {"columns": values if heads.members > 1 else None},
            "mlp.shared_expert_gate": {"is_squeezed": True},
        }
        return replace(plain, **changes.get(layer, {"values": plus_one()} if layer.endswith("norm") else {}))


class Qwen35Moe(_Experts, Qwen35):
    name, family = "qwen35moe", Qwen35MoeConfig  # type: ignore[assignment]
    sizes: ClassVar = {**Qwen35.sizes, **_EXPERTS, "ffn_width": _SHARED_FFN}
    harmless: ClassVar = {**Architecture.harmless, _FFN: None}

    def read_ffn(self, settings: Settings, fields: Fields) -> Fields:
        return {}


_ALL = (Llama, Qwen2, Qwen3, SmolLM3, Granite, GPT2, Gemma3, Gemma4, Qwen3Moe, GptOss, Qwen35, Qwen35Moe)
ARCHITECTURES: dict[str, Architecture] = {kind.name: kind() for kind in _ALL}


def architecture_of(model: DecoderConfig) -> Architecture | None:
    fitting = {one.variant: one for one in ARCHITECTURES.values() if type(model) is one.family}
    return fitting.get(model.hf_type) or fitting.get(None)

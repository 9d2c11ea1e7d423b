"""gpt-oss: experts with biases and a clamped gate, attention sinks, and a window in every other block."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

from unified_trainer.models.expert_specs import ClampedSwiGLU, MixtureOfExperts
from unified_trainer.models.families.experts import EXPERT_KEYS, ExpertsConfig, with_num_experts
from unified_trainer.models.families.hybrid import HybridConfig
from unified_trainer.models.families.llama import llama_format
from unified_trainer.models.rope import ORIGINAL_CONTEXT
from unified_trainer.models.specs import Attention, Block
from unified_trainer.schema.types import Count, Positive

_SWIGLU_ALPHA = 1.702
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL_CONTEXT: 4096}
"""What Transformers takes for a `config.json` that says nothing of RoPE's scaling, or null."""
_FORMAT = llama_format(
    "GptOssForCausalLM",
    *("attention_bias", "sliding_window", "swiglu_limit"),
    context=131072,
    keys=EXPERT_KEYS | {"expert_width": "intermediate_size"},
    implemented={"swiglu_alpha": (_SWIGLU_ALPHA,)},
    intermediate_size=2880,
    head_dim=64,
    num_key_value_heads=8,
    num_experts=128,
    num_experts_per_tok=4,
)


class GptOssConfig(ExpertsConfig, HybridConfig):
    hf_formats: ClassVar = {
        "gpt_oss": replace(_FORMAT, experts="transposed", older_keys=("num_local_experts",))
    }
    full_interval: ClassVar = 2

    type: Literal["gpt_oss"] = "gpt_oss"
    """The model family."""
    sliding_window: Count = 128
    """How many tokens each one sees, itself included, outside `full_layers`."""
    rope_theta: Positive = 150000.0
    """The base of the rotary position embedding."""
    attention_bias: bool = True
    """The four layers of attention have biases."""
    norm_eps: Positive = 1e-5
    """Added to the mean square in each norm."""
    swiglu_limit: Positive = 7.0
    """Where the two inputs of an expert's gate are clamped."""

    def attention(self, index: int) -> Attention:
        window = None if self.is_full(index) else self.sliding_window
        return replace(super().attention(index), window=window, sinks=True)

    def block(self, index: int) -> Block:
        activation = ClampedSwiGLU(_SWIGLU_ALPHA, self.swiglu_limit)
        experts = self.stacked_experts(self.layers, activation=activation, bias=True)
        return replace(super().block(index), ffn=MixtureOfExperts("mlp", experts, router_name="router"))

    @classmethod
    def fields_from_hf(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        if settings.get("rope_parameters") is None:
            settings = {**settings, "rope_parameters": _YARN}
        return super().fields_from_hf(with_num_experts(settings))

    def to_hf(self) -> dict[str, Any]:
        settings = super().to_hf()
        settings["num_local_experts"] = settings.pop("num_experts")
        return settings if self.rope_scaling else settings | {"rope_parameters": self.rope_parameters()}

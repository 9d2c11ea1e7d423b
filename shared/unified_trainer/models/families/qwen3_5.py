"""Qwen3.5: Gated DeltaNet in three blocks of four, and gated attention. It may have experts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from unified_trainer.models.delta_net import DeltaNet
from unified_trainer.models.expert_specs import MixtureOfExperts
from unified_trainer.models.families.experts import EXPERT_KEYS, ExpertsConfig
from unified_trainer.models.families.hybrid import HybridConfig
from unified_trainer.models.families.llama import llama_format
from unified_trainer.models.hf_format import HfFormat, Wrapper
from unified_trainer.models.rope import Rope
from unified_trainer.models.specs import MLP, Attention, Block
from unified_trainer.schema.section import refuse
from unified_trainer.schema.types import Count, Positive

_KEYS = {
    "rotary_fraction": "partial_rotary_factor",
    "linear_heads": "linear_num_value_heads",
    "linear_key_heads": "linear_num_key_heads",
    "linear_head_size": "linear_value_head_dim",
    "linear_key_size": "linear_key_head_dim",
    "conv_size": "linear_conv_kernel_dim",
}
_DEFAULTS = {
    "head_dim": 256,
    "linear_num_value_heads": 32,
    "linear_num_key_heads": 16,
    "linear_value_head_dim": 128,
    "linear_key_head_dim": 128,
}


def _formats(
    model_type: str, class_name: str, keys: Mapping[str, str], **defaults: Any
) -> dict[str, HfFormat]:
    fixed: dict[str, tuple[Any, ...]] = {"attn_output_gate": (True,), "mlp_only_layers": ([], None)}
    plain = llama_format(
        class_name, "attention_bias", context=32768, keys={**_KEYS, **keys}, implemented=fixed
    )
    wrapper = Wrapper(model_type, "model.language_model.", is_needed=True)
    defaults = {**plain.defaults, **_DEFAULTS, **defaults}
    older_keys = ("full_attention_interval",)
    return {f"{model_type}_text": replace(plain, defaults=defaults, wrapper=wrapper, older_keys=older_keys)}


class _Qwen35(HybridConfig):
    norm_kind: ClassVar = "rms_plus_one"
    other_layer_type: ClassVar = "linear_attention"
    full_interval: ClassVar = 4
    interval_key: ClassVar = "full_attention_interval"

    rotary_fraction: Positive = Field(0.25, le=1)
    """The part of each head of full attention that has rotary positions."""
    linear_heads: Count = Field(default_factory=lambda known: known.get("heads", 1))
    """The heads of values in [Gated DeltaNet](models.md#gated-deltanet). By default, `heads`."""
    linear_key_heads: Count = Field(default_factory=lambda known: known.get("linear_heads", 1))
    """Its heads of queries and keys. By default, `linear_heads`."""
    linear_head_size: Count = Field(default_factory=lambda known: known.get("head_size", 1))
    """The size of its heads of values. By default, `head_size`."""
    linear_key_size: Count = Field(default_factory=lambda known: known.get("linear_head_size", 1))
    """The size of its heads of queries and keys. By default, `linear_head_size`."""
    conv_size: Count = 4
    """The number of tokens that its convolution sees."""

    @property
    def _rotary_size(self) -> int:
        return int(self.head_size * self.rotary_fraction)

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.linear_heads % self.linear_key_heads:
            problem = f"is {self.linear_key_heads}, which does not divide `model.linear_heads`."
            raise refuse("linear_key_heads", f"{problem} Set it to a number that does.")
        if self._rotary_size % 2 or not self._rotary_size:
            problem = (
                f"rotates {self._rotary_size} of a head's {self.head_size} channels, but they come in pairs."
            )
            raise refuse("rotary_fraction", f"{problem} Change it, or `model.head_size`.")
        return self

    def attention(self, index: int) -> Attention:
        rope = Rope(self._rotary_size, self.rope_theta, self.rope_scaling)
        return replace(super().attention(index), rope=rope, qk_norm=self.norm("qk_norm"), output_gate=True)

    def block(self, index: int) -> Block:
        if self.is_full(index):
            return super().block(index)
        mixer = DeltaNet(
            "linear_attn",
            self.width,
            key_heads=self.linear_key_heads,
            heads=self.linear_heads,
            key_size=self.linear_key_size,
            head_size=self.linear_head_size,
            conv_size=self.conv_size,
            eps=self.norm_eps,
        )
        return replace(super().block(index), mixer=mixer)

    def rope_parameters(self) -> dict[str, Any]:
        return super().rope_parameters() | {"partial_rotary_factor": self.rotary_fraction}

    def to_hf(self) -> dict[str, Any]:
        """Use the newer section for RoPE, which is all that this family has ever had."""
        settings = super().to_hf() | {"rope_parameters": self.rope_parameters()}
        return {key: value for key, value in settings.items() if key not in ("rope_theta", "rope_scaling")}


class Qwen35Config(_Qwen35):
    hf_formats: ClassVar = _formats(
        "qwen3_5", "Qwen3_5ForCausalLM", {}, intermediate_size=12288, num_key_value_heads=4
    )

    type: Literal["qwen3_5"] = "qwen3_5"
    """The model family."""


class Qwen35MoeConfig(ExpertsConfig, _Qwen35):
    hf_formats: ClassVar = _formats(
        "qwen3_5_moe",
        "Qwen3_5MoeForCausalLM",
        EXPERT_KEYS | {"ffn_width": "shared_expert_intermediate_size"},
        num_key_value_heads=2,
        num_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    )

    type: Literal["qwen3_5_moe"] = "qwen3_5_moe"
    """The model family. Its shared expert, which every token goes through, has the size `ffn_width`."""

    def block(self, index: int) -> Block:
        shared = MLP("shared_expert", self.width, self.ffn_width, gated=True)
        return replace(
            super().block(index),
            ffn=MixtureOfExperts("mlp", self.stacked_experts(self.layers), shared=shared),
        )

"""Qwen3-MoE: Qwen3's attention, with experts in place of the MLP."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from unified_trainer.models.expert_specs import MixtureOfExperts
from unified_trainer.models.families.experts import EXPERT_KEYS, ExpertsConfig, with_num_experts
from unified_trainer.models.families.llama import check_block_numbers, llama_format
from unified_trainer.models.hf_format import UnsupportedSetting
from unified_trainer.models.specs import Attention, Block
from unified_trainer.schema.types import NonNegativeInt

_FORMAT = llama_format(
    "Qwen3MoeForCausalLM",
    *("attention_bias", "sliding_window"),
    context=32768,
    keys=EXPERT_KEYS | {"normalize_top_k": "norm_topk_prob"},
    intermediate_size=6144,
    num_key_value_heads=4,
    num_experts=128,
    num_experts_per_tok=8,
    moe_intermediate_size=768,
    norm_topk_prob=False,
    sliding_window=4096,
)


class Qwen3MoeConfig(ExpertsConfig):
    hf_formats: ClassVar = {
        "qwen3_moe": replace(_FORMAT, experts="apart", older_keys=("num_experts", "head_dim"))
    }

    type: Literal["qwen3_moe"] = "qwen3_moe"
    """The model family."""
    normalize_top_k: bool = True
    """The probabilities of a token's experts, which weight their outputs, are scaled to add up to 1."""
    dense_layers: tuple[NonNegativeInt, ...] = ()
    """The blocks, from 0, that have an MLP of `ffn_width` instead of experts."""

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        check_block_numbers("dense_layers", self.dense_layers, self.layers)
        return self

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), window=self.sliding_window, qk_norm=self.norm("qk_norm"))

    def block(self, index: int) -> Block:
        if index in self.dense_layers:
            return super().block(index)
        experts = self.stacked_experts(
            self.layers - len(set(self.dense_layers)), normalize=self.normalize_top_k
        )
        return replace(super().block(index), ffn=MixtureOfExperts("mlp", experts))

    @classmethod
    def fields_from_hf(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        fields = super().fields_from_hf(with_num_experts(settings))
        if fields.get("experts") == 0:
            raise UnsupportedSetting("num_experts", 0)
        if not settings.get("use_sliding_window"):
            fields.pop("sliding_window", None)
        step, named = settings.get("decoder_sparse_step", 1), settings.get("mlp_only_layers") or []
        if not (isinstance(step, int) and step > 0):
            raise UnsupportedSetting("decoder_sparse_step", step)
        if not isinstance(named, list):
            raise UnsupportedSetting("mlp_only_layers", named)
        if not isinstance(layers := fields.get("layers"), int):
            return fields  # The schema refuses it.
        return fields | {
            "dense_layers": [index for index in range(layers) if index in named or (index + 1) % step]
        }

    def to_hf(self) -> dict[str, Any]:
        return super().to_hf() | {
            "mlp_only_layers": list(self.dense_layers),
            "decoder_sparse_step": 1,
            "use_sliding_window": self.sliding_window is not None,
        }

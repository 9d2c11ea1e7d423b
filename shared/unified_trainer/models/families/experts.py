"""The settings that all families with experts share."""

import math
from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, model_validator

from unified_trainer.models.expert_specs import Experts
from unified_trainer.models.families.llama import LlamaLikeConfig
from unified_trainer.schema.section import refuse
from unified_trainer.schema.types import Count, NonNegative

EXPERT_KEYS = {
    "experts": "num_experts",
    "active_experts": "num_experts_per_tok",
    "expert_width": "moe_intermediate_size",
    "balance_weight": "router_aux_loss_coef",
}


def default_expert_width(known: Mapping[str, Any]) -> int:
    return 32 * math.ceil(known.get("ffn_width", 1) / known.get("active_experts", 1) / 32)


class ExpertsConfig(LlamaLikeConfig):
    experts: Count = 8
    """The number of [experts](models.md#experts) in a block."""
    active_experts: Count = 2
    """How many of them each token goes through."""
    expert_width: Count = Field(default_factory=default_expert_width)
    """The inner size of each expert. By default `ffn_width` over `active_experts`, rounded up to 32s."""
    balance_weight: NonNegative = 0.001
    """The weight of the loss that keeps the experts evenly loaded. A pretrained model has 0, unless its
    `config.json` sets `output_router_logits`."""

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.experts and self.active_experts > self.experts:
            problem = f"is {self.active_experts}, but `model.experts` is only {self.experts}."
            raise refuse("active_experts", f"{problem} Lower it.")
        return self

    @classmethod
    def fields_from_hf(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Take the loss's weight only where Transformers does. gpt-oss is published with an unused 0.9."""
        fields = super().fields_from_hf(settings)
        return fields if settings.get("output_router_logits") else fields | {"balance_weight": 0.0}

    def stacked_experts(self, blocks: int, **options: Any) -> Experts:
        """Return the experts of one of so many blocks, whose balancing losses are averaged."""
        sizes: dict[str, Any] = {"count": self.experts, "top_k": self.active_experts}
        weight = self.balance_weight / blocks
        return Experts("experts", self.width, self.expert_width, **sizes, balance_weight=weight, **options)


def with_num_experts(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a `config.json` with the count under `num_experts`. Transformers takes two keys for it."""
    counts = {"num_experts": settings["num_local_experts"]} if "num_local_experts" in settings else {}
    return {**settings, **counts}

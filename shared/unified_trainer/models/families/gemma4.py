"""Gemma 4: Gemma 3 with wider global heads, shared keys, an embedding for each block, and experts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from unified_trainer.models.expert_specs import ScaledRouter, SideExperts
from unified_trainer.models.families.experts import EXPERT_KEYS, ExpertsConfig, default_expert_width
from unified_trainer.models.families.gemma3 import SLIDING, GemmaConfig, gemma_format, rope_sections
from unified_trainer.models.families.hybrid import FULL
from unified_trainer.models.hf_format import UnsupportedSetting, Wrapper
from unified_trainer.models.rope import Rope
from unified_trainer.models.specs import (
    Architecture,
    Attention,
    Block,
    Embedding,
    LayerEmbedding,
    LayerInput,
    Linear,
    Norm,
)
from unified_trainer.schema.section import refuse
from unified_trainer.schema.types import Count, NonNegativeInt, Positive

_KEYS = {
    "rotary_fraction": "partial_rotary_factor",
    "global_head_size": "global_head_dim",
    "global_kv_heads": "num_global_key_value_heads",
    "values_from_keys": "attention_k_eq_v",
    "shared_kv_layers": "num_kv_shared_layers",
    "double_wide_mlp": "use_double_wide_mlp",
    "layer_input_width": "hidden_size_per_layer_input",
    "layer_input_vocab_size": "vocab_size_per_layer_input",
    **EXPERT_KEYS,
    "active_experts": "top_k_experts",
}
_PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
_FORMAT = replace(
    gemma_format(
        "Gemma4ForCausalLM",
        _KEYS,
        {"use_bidirectional_attention": (None, "vision")},
        vocab_size=262144,
        num_hidden_layers=30,
        global_head_dim=512,
        hidden_size_per_layer_input=256,
        vocab_size_per_layer_input=262144,
    ),
    wrapper=Wrapper("gemma4", "model.language_model."),
    older_keys=("global_head_dim", "num_global_key_value_heads"),
)


class Gemma4Config(GemmaConfig, ExpertsConfig):
    hf_formats: ClassVar = {"gemma4_text": _FORMAT}

    type: Literal["gemma4"] = "gemma4"
    """The model family."""
    rotary_fraction: Positive = Field(0.25, le=1)
    """The part of each head of full attention that has rotary positions."""
    global_head_size: Count = Field(default_factory=lambda known: known.get("head_size", 1))
    """The size of the heads in `full_layers`. By default, `head_size`."""
    global_kv_heads: Count = Field(default_factory=lambda known: known.get("kv_heads", 1))
    """With `values_from_keys`, the heads of keys in `full_layers`. By default, `kv_heads`."""
    values_from_keys: bool = False
    """In `full_layers`, the projection of the keys gives the values too."""
    shared_kv_layers: NonNegativeInt = 0
    """So many last blocks take their keys and values from the latest earlier block of their kind."""
    double_wide_mlp: bool = False
    """Those blocks have an MLP of twice `ffn_width`."""
    layer_input_width: NonNegativeInt = 0
    """The size of the embedding that each block has of its own. 0 is none."""
    layer_input_vocab_size: Count | None = None
    """The rows of those embeddings, where there are more than `vocab_size`."""
    experts: NonNegativeInt = 0
    """The number of [experts](models.md#experts) beside each block's MLP."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._refuse_unused(
            "active_experts", "balance_weight", unless=self.experts > 0, needs="`model.experts`"
        )
        self._refuse_unused(
            "layer_input_vocab_size", unless=self.layer_input_width > 0, needs="`model.layer_input_width`"
        )
        if not self.experts and self.expert_width != default_expert_width(vars(self)):
            raise refuse(
                "expert_width", "has no effect without `model.experts`. Set that, or remove this field."
            )
        if self.global_head_size % 2:
            raise refuse("global_head_size", "is odd, but rotary positions need an even size. Change it.")
        if self.heads % self.global_kv_heads:
            raise refuse("global_kv_heads", f"does not divide `model.heads`, {self.heads}. Change it.")
        if self.global_kv_heads != self.kv_heads and not self.values_from_keys:
            raise refuse(
                "global_kv_heads",
                "has no effect without `model.values_from_keys`. Set that, or remove this field.",
            )
        if self.rope_scaling and self.rope_scaling.type != "linear" and self.rotary_fraction < 1:
            problem = f"is {self.rope_scaling.type}, which Transformers' Gemma 4 cannot compute."
            raise refuse("rope_scaling.type", f"{problem} Set it to linear.")
        own = {self.layer_type(index) for index in range(self.layers - self.shared_kv_layers)}
        if own != {self.layer_type(index) for index in range(self.layers)}:
            problem = (
                f"is {self.shared_kv_layers}, so some blocks have no earlier one of their kind to share with."
            )
            raise refuse("shared_kv_layers", f"{problem} Lower it.")
        return self

    def is_full(self, index: int) -> bool:
        return index == self.layers - 1 or super().is_full(index)

    def _shares_kv(self, index: int) -> bool:
        return index >= self.layers - self.shared_kv_layers

    def attention(self, index: int) -> Attention:
        attention, kind = (
            replace(super().attention(index), scale=1.0, norms_values=True),
            self.layer_type(index),
        )
        if kind == FULL:
            size = self.global_head_size
            attention = replace(
                attention,
                head_size=size,
                kv_heads=self.global_kv_heads,
                values_from_keys=self.values_from_keys,
                rope=Rope(size, self.rope_theta, self.rope_scaling, self.rotary_fraction),
            )
        # The scores are not scaled, so the two norms start with the usual factor between them.
        qk_norm = replace(self.norm("qk_norm"), initial_scale=attention.head_size**-0.25)
        attention = replace(attention, qk_norm=qk_norm)
        if self._shares_kv(index):
            return replace(attention, reuses_kv=kind)
        following = next(
            (later for later in range(index + 1, self.layers) if self.layer_type(later) == kind), index
        )
        return replace(attention, stores_kv=kind) if self._shares_kv(following) else attention

    def mlp_width(self, index: int) -> int:
        return 2 * self.ffn_width if self.double_wide_mlp and self._shares_kv(index) else self.ffn_width

    def block(self, index: int) -> Block:
        block = replace(super().block(index), output_scale_name="layer_scalar")
        if self.experts:
            beside = SideExperts(
                self.norm("post_feedforward_layernorm_1"),
                ScaledRouter("router", self.width, self.experts, self.norm_eps),
                self.norm("pre_feedforward_layernorm_2"),
                self.stacked_experts(self.layers, activation="gelu"),
                self.norm("post_feedforward_layernorm_2"),
            )
            block = replace(block, side_experts=beside)
        if size := self.layer_input_width:
            gate = Linear("per_layer_input_gate", self.width, size)
            projection = Linear("per_layer_projection", size, self.width)
            block = replace(
                block, layer_input=LayerInput(gate, projection, self.norm("post_per_layer_input_norm"))
            )
        return block

    @property
    def _layer_input_rows(self) -> int:
        return max(self.layer_input_vocab_size or 0, self.vocab_size)

    def architecture(self) -> Architecture:
        if not (size := self.layer_input_width):
            return super().architecture()
        layer_embedding = LayerEmbedding(
            Embedding("embed_tokens_per_layer", self._layer_input_rows, self.layers * size, scale=size**0.5),
            Linear("per_layer_model_projection", self.width, self.layers * size),
            Norm("per_layer_projection_norm", size, self.norm_eps),
        )
        return replace(super().architecture(), layer_embedding=layer_embedding)

    @classmethod
    def fields_from_hf(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        expert_width = settings.get("moe_intermediate_size") or settings.get("expert_intermediate_size")
        fields = super().fields_from_hf(_with_plain_rope(settings) | {"moe_intermediate_size": expert_width})
        if not isinstance(layers := fields.get("layers"), int):
            return fields  # The schema refuses it.
        fields["full_layers"] = sorted({*fields["full_layers"], layers - 1})
        if not fields.get("values_from_keys"):
            fields.pop("global_kv_heads", None)
        if "per_layer_config" in settings:
            fields |= _global_sizes(settings["per_layer_config"], fields)
        rows, ids = fields.pop("layer_input_vocab_size", None), fields.get("vocab_size")
        if fields.get("layer_input_width") and rows != ids:
            if not (isinstance(rows, int) and isinstance(ids, int) and rows > ids):
                raise UnsupportedSetting("vocab_size_per_layer_input", rows)
            fields["layer_input_vocab_size"] = rows
        if settings.get("enable_moe_block"):
            return fields
        return {name: value for name, value in fields.items() if name not in EXPERT_KEYS}

    def rope_parameters(self) -> dict[str, Any]:
        sections = super().rope_parameters()
        if self.rotary_fraction < 1:
            sections[FULL] |= _PROPORTIONAL | {"partial_rotary_factor": self.rotary_fraction}
        return sections

    def to_hf(self) -> dict[str, Any]:
        """Use the newer section for RoPE, which is all that this family has ever had."""
        settings = super().to_hf() | {
            "rope_parameters": self.rope_parameters(),
            "enable_moe_block": self.experts > 0,
        }
        settings["vocab_size_per_layer_input"] = self._layer_input_rows
        unused = ["rope_theta", "rope_local_base_freq", "rope_scaling", "partial_rotary_factor"]
        unused += [] if self.experts else [_KEYS[name] for name in EXPERT_KEYS]
        return {key: value for key, value in settings.items() if key not in unused}


def _with_plain_rope(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a `config.json` in which `proportional` RoPE is a partial one, with any linear scaling."""
    if settings.get("rope_scaling"):  # Transformers' Gemma 4 has no older keys.
        raise UnsupportedSetting("rope_scaling", settings["rope_scaling"])
    full, local = rope_sections(settings) if settings.get("rope_parameters") else (dict(_PROPORTIONAL), {})
    if full.get("rope_type") == "proportional":
        full = (
            {"partial_rotary_factor": 1.0} | full | {"rope_type": "linear" if "factor" in full else "default"}
        )
    elif full.setdefault("partial_rotary_factor", 1.0) != 1:
        raise UnsupportedSetting(f"rope_parameters.{FULL}", full)
    return {**settings, "rope_parameters": {FULL: full, SLIDING: local}}


def _global_sizes(by_layer: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields that `per_layer_config` gives, if it treats all blocks of a kind alike."""
    plain = {"head_dim": fields.get("head_size"), "num_key_value_heads": fields.get("kv_heads")}
    try:
        given = {int(index): plain | own for index, own in (by_layer or {}).items()}
    except (AttributeError, TypeError, ValueError):
        raise UnsupportedSetting("per_layer_config", by_layer) from None
    full = given.get(fields["layers"] - 1, plain)
    for index in range(fields["layers"]):
        if (
            given.get(index, plain) != (full if index in fields["full_layers"] else plain)
            or full.keys() != plain.keys()
        ):
            raise UnsupportedSetting("per_layer_config", by_layer)
    return {"global_head_size": full["head_dim"], "global_kv_heads": full["num_key_value_heads"]}

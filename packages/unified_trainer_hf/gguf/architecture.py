"""The base class of llama.cpp's architectures. Each is described once, for reading and writing alike."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from unified_trainer.models.families.hybrid import HybridConfig
from unified_trainer.models.family import DecoderConfig
from unified_trainer.models.outline import block_of
from unified_trainer.models.rope import Rope
from unified_trainer_hf.gguf.placement import Placement, Regroup
from unified_trainer_hf.gguf.rope import DIVISORS, StoredRope, read_rope, stored_rope
from unified_trainer_hf.gguf.settings import Settings, Unwritable, not_computed

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
KV_HEADS, WINDOW = "attention.head_count_kv", "attention.sliding_window"
KEY_SIZE, VALUE_SIZE = "attention.key_length", "attention.value_length"

Fields = dict[str, Any]

log = logging.getLogger("unified_trainer.hf")

_USEFUL_CONTEXT = 1024


class Architecture:
    """A family as llama.cpp has it. The defaults are those of a model with Llama's tensors.

    The methods take the family's own config, whichever that is.
    """

    name: ClassVar[str]
    family: ClassVar[type[DecoderConfig]]
    variant: ClassVar[str | None] = None
    sizes: ClassVar[Mapping[str, str]] = {
        "layers": "block_count",
        "width": "embedding_length",
        "heads": "attention.head_count",
        "context_length": "context_length",
    }
    """The key of each field that is a whole number."""
    numbers: ClassVar[Mapping[str, str]] = {"norm_eps": "attention.layer_norm_rms_epsilon"}
    fixed: ClassVar[Mapping[str, Any]] = {"attention_bias": False, "mlp_bias": False}
    """The fields for which llama.cpp has only one value."""
    harmless: ClassVar[Mapping[str, tuple[Any, ...] | None]] = {
        "vocab_size": None,
        "tensor_data_layout": None,
        "attention.layer_norm_epsilon": None,
        "rope.scaling.finetuned": None,
        "rope.scaling.yarn_beta_fast": (32,),
        "rope.scaling.yarn_beta_slow": (1,),
        "attention.causal": (True,),
        "expert_gating_func": (1,),
        "expert_weights_norm": (True,),
    }
    """Keys that change nothing if they have one of these values. None is any."""
    tensors: ClassVar[Mapping[str, str]] = {
        "embed_tokens": "token_embd",
        "norm": "output_norm",
        "lm_head": "output",
        "input_layernorm": "attn_norm",
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
        "self_attn.o_proj": "attn_output",
        "self_attn.q_norm": "attn_q_norm",
        "self_attn.k_norm": "attn_k_norm",
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "ffn_gate",
        "mlp.up_proj": "ffn_up",
        "mlp.down_proj": "ffn_down",
        "mlp.gate": "ffn_gate_inp",
        "mlp.experts.gate_up_proj": "ffn_gate_exps ffn_up_exps",
        "mlp.experts.down_proj": "ffn_down_exps",
    }
    """The file's name for each layer or bare tensor, without the block. Two names share the rows."""
    rotates_neighbours: ClassVar = False
    """True if llama.cpp rotates the channels 2i and 2i + 1 together, which reorders queries and keys."""
    takes_divisors: ClassVar = False
    """True if llama.cpp reads the tensor that divides the rotary frequencies."""
    has_local_rope: ClassVar = False
    """True if the blocks with a sliding window have rotary positions of their own, without scaling."""

    def as_stored(self, model: Any) -> Any:
        """Return the model with the tensors that llama.cpp insists on. It computes the same."""
        return model

    def check(self, model: Any) -> None:
        """Raise `Unwritable` if llama.cpp would fail, or compute something else."""
        for field, value in self.fixed.items():
            if getattr(model, field) != value:
                raise Unwritable(field, f"always has {str(value).lower()} for this family")
        if isinstance(model, HybridConfig) and len(set(map(model.is_full, range(model.layers)))) == 1:
            raise Unwritable("full_layers", "needs blocks both with and without full attention")
        if self._lacks_window(model):
            raise Unwritable("sliding_window", "lets this family see the whole of `model.context_length`")

    def _lacks_window(self, model: Any) -> bool:
        window = None if isinstance(model, HybridConfig) else getattr(model, "sliding_window", None)
        return window is not None and window < model.context_length

    def nearest(self, model: Any) -> Any:
        """Return the model, changed where llama.cpp cannot follow a family's published settings."""
        if self._lacks_window(model) and model.sliding_window >= _USEFUL_CONTEXT:
            log.warning(
                "llama.cpp has no sliding window for this family, so the file's context ends where the "
                "window does, at %s tokens.",
                f"{model.sliding_window:,}",
            )
            return model.model_copy(update={"context_length": model.sliding_window})
        return model

    def check_read(self, model: Any, settings: Settings) -> None:
        """Refuse a model that was read, if llama.cpp computes something else with its file."""

    def write(self, model: Any) -> dict[str, Any]:
        """Return the settings, without the architecture's name before the keys."""
        settings: dict[str, Any] = {key: getattr(model, field) for field, key in self.sizes.items()}
        settings |= {key: float(getattr(model, field)) for field, key in self.numbers.items()}
        settings |= {"vocab_size": model.vocab_size, "feed_forward_length": model.ffn_width}
        return settings | self.write_attention(model)

    def read(self, settings: Settings) -> Fields:
        """Return the fields of the model, unchecked."""
        fields: Fields = {field: settings.size(key) for field, key in self.sizes.items()}
        fields |= {field: settings.number(key) for field, key in self.numbers.items()}
        tensors = settings.file.tensors
        fields["vocab_size"] = tensors[EMBEDDING].shape[0] if EMBEDDING in tensors else 1
        fields |= {"tie_embeddings": HEAD not in tensors} | (
            {"variant": self.variant} if self.variant else {}
        )
        return fields | self.read_attention(settings, fields) | self.read_ffn(settings, fields)

    def write_attention(self, model: Any) -> dict[str, Any]:
        sizes = {KV_HEADS: model.kv_heads, KEY_SIZE: model.head_size, VALUE_SIZE: model.head_size}
        return sizes | self.stored_rope(model).settings

    def read_attention(self, settings: Settings, fields: Fields) -> Fields:
        size = settings.size(KEY_SIZE, fields["width"] // max(fields["heads"], 1))
        settings.expect(VALUE_SIZE, size)
        own = {"head_size": size, "kv_heads": settings.size(KV_HEADS, fields["heads"])}
        return own | self.read_rope(settings, size)

    def read_ffn(self, settings: Settings, fields: Fields) -> Fields:
        return {"ffn_width": settings.size("feed_forward_length")}

    def rope(self, model: Any) -> Rope:
        """Return the rotary positions of the blocks with full attention."""
        return Rope(model.head_size, model.rope_theta, model.rope_scaling)

    def stored_rope(self, model: Any) -> StoredRope:
        rope = stored_rope(
            self.rope(model), takes_divisors=self.takes_divisors, has_local=self.has_local_rope
        )
        return rope if rope.source else rope._replace(divisors=None)

    def read_rope(self, settings: Settings, size: int) -> Fields:
        rope = read_rope(settings, size, takes_divisors=self.takes_divisors, has_local=self.has_local_rope)
        fields: Fields = {"rope_theta": rope.theta, "rope_scaling": rope.scaling}
        return fields | self.read_rotating(settings, rope.rotating)

    def read_rotating(self, settings: Settings, fraction: float) -> Fields:
        if fraction < 1:
            raise not_computed(settings.file, f"pairs that do not rotate, in `{DIVISORS}`")
        return {}

    def is_unused(self, model: Any, name: str) -> bool:
        """Return whether a file may have a tensor that is no parameter of the model."""
        return self.takes_divisors and name == DIVISORS

    def placements(self, model: DecoderConfig, present: Collection[str] = ()) -> dict[str, Placement]:
        """Return the place of each parameter. `present` has a file's names, where there is a choice."""
        placements = {}
        for parameter in model.parameters():
            block = block_of(parameter.name)
            own = parameter.name.split(".", 3 if block else int(parameter.name != "lm_head.weight"))[-1]
            layer, dot, kind = (own, "", "") if own in self.tensors else own.rpartition(".")
            start = f"blk.{block[1]}." if block else ""
            names = tuple(f"{start}{name}{dot}{kind}" for name in self.tensors[layer].split())
            if "_exps" in names[0] and layer.endswith("gate_up_proj"):
                ways = [[f"{start}ffn_{x}_exps.{kind}" for x in way] for way in (["gate_up"], ["gate", "up"])]
                names = next((tuple(way) for way in ways if way[0] in present), names)
            placements[parameter.name] = self.place(model, layer, Placement(parameter, names))
        return placements

    def place(self, model: Any, layer: str, plain: Placement) -> Placement:
        """Return the placement of a tensor of `layer`, given the one that only renames it."""
        if self.rotates_neighbours and layer in ("self_attn.q_proj", "self_attn.k_proj"):
            return replace(plain, rows=Regroup(2, model.head_size // 2))
        return plain


def full_interval(model: HybridConfig) -> int:
    """Return n, where every nth block has full attention. llama.cpp has no other pattern."""
    full = [index for index in range(model.layers) if model.is_full(index)]
    interval = full[0] + 1 if full else model.layers + 1
    if full != every(interval, model.layers):
        raise Unwritable("full_layers", "has full attention only in every nth block of this family")
    return interval


def read_full_layers(settings: Settings, key: str, layers: int, default: int) -> list[int]:
    """Read an interval, or a list that is false for each block with full attention."""
    if isinstance(pattern := settings.raw(key, default), list):
        return [index for index, is_other in enumerate(settings.sizes(key, layers)) if not is_other]
    if type(pattern) is not int or pattern < 1:
        raise settings.damaged(key)
    return every(pattern, layers)


def every(interval: int, layers: int) -> list[int]:
    return list(range(interval - 1, layers, interval))

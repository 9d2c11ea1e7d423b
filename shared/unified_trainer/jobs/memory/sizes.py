"""The sizes of a language model from which its memory follows, without loading it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.model_io.transformers_model import transformers_plugin
from unified_trainer.models import AnyModelConfig, TextModelConfig, TransformersConfig
from unified_trainer.models.adapter import AdapterPlan
from unified_trainer.models.adapter_choice import lies_in, plan_adapter
from unified_trainer.models.family import FamilyConfig
from unified_trainer.models.lora import LoraConfig
from unified_trainer.models.outline import Outline
from unified_trainer.models.packed import PackedFormat
from unified_trainer.models.parameter import Parameter
from unified_trainer.models.rope import Rope
from unified_trainer.models.specs import MLP, Attention, Block, Norm, parameters_of
from unified_trainer.utils.dtypes import PRECISIONS


@dataclass(frozen=True)
class ModelSizes:
    """A model's blocks and tensors, before an adapter freezes any."""

    blocks: tuple[Block, ...]
    parameters: list[Parameter]
    width: int
    vocab_size: int
    stored_in: str = "fp32"
    """What `model.frozen_dtype: auto` stands for."""
    packed: Mapping[str, PackedFormat] = field(default_factory=dict)
    """The matrices that are quantized in the base's files."""
    kv_share: float = 1
    """The share of the blocks' keys and values that a cache holds. Transformers repeats them only later."""

    @classmethod
    def of(cls, model: TextModelConfig, saved: SavedModel | None) -> "ModelSizes | None":
        """Return None for a model of Transformers whose config does not name its sizes in the usual way."""
        base = saved and (saved.base or saved)
        stored_in = base.expected_dtype if base else "fp32"
        if not isinstance(model, TransformersConfig):
            blocks = model.architecture().blocks
            packed = base.packed_formats() if base else {}
            return cls(blocks, model.parameters(), model.width, model.vocab_size, stored_in, packed)
        assert base is not None
        settings = transformers_plugin().read_config(base, model.trust_code).get_text_config()
        layers, width = _size(settings, "num_hidden_layers"), _size(settings, "hidden_size")
        if not (layers and width):
            return None
        parameters = [Parameter(name, spec.shape) for name, spec in base.stored_specs().items()]
        heads = _size(settings, "num_attention_heads") or 1
        kv_share = (_size(settings, "num_key_value_heads") or heads) / heads
        blocks = (_typical_block(settings, width),) * layers
        return cls(blocks, parameters, width, model.vocab_size, stored_in, kv_share=kv_share)

    def packed_for(self, model: AnyModelConfig) -> Mapping[str, PackedFormat]:
        """Return the matrices that stay packed in a run, without reading the base's weights."""
        if isinstance(model, TransformersConfig):
            return model.likely_packed({one.name: one.shape for one in self.parameters}, self.stored_in)
        if not (isinstance(model, FamilyConfig) and (plan := model.adapter_plan())):
            return {}
        if model.quantization:
            format = model.quantized_format(PRECISIONS[self.stored_in])
            return dict.fromkeys(model.matrices_to_quantize()[0], format)
        return {name: format for name, format in self.packed.items() if name not in plan.whole}

    def blocks_with_gradients(self, model: AnyModelConfig) -> int:
        """Return how many blocks the backward pass goes through, counted from the last."""
        if isinstance(lora := _adapter_of(model), AdapterPlan):
            return lora.blocks_with_gradients(len(self.blocks))
        return len(self.blocks) if lora.also_train or lora.train_tokens else lora.layers or len(self.blocks)

    def trains_head(self, model: AnyModelConfig) -> bool:
        if isinstance(lora := _adapter_of(model), AdapterPlan):
            return lora.trains_head
        return any("head" in name or "embed" in name for name in lora.also_train)

    def adapters(self, model: AnyModelConfig) -> list[Parameter]:
        """Return what trains under an adapter. Where the targets name no layer of ours, all layers count."""
        if isinstance(lora := _adapter_of(model), AdapterPlan):
            return lora.parameters()
        layers = {
            parameter.name.removesuffix(".weight"): parameter.shape
            for index, block in enumerate(self.blocks)
            for parameter in parameters_of(*block.layers(), within=f"blocks.{index}")
            if parameter.role == "linear"
        }
        ends = {name.rpartition(".")[2] for name in layers}
        targets = tuple(end for target in lora.targets or () if (end := target.rpartition(".")[2]) in ends)
        count = min(lora.layers or len(self.blocks), len(self.blocks))
        plain = LoraConfig(rank=lora.rank, variant=lora.variant, targets=targets or None, layers=count)
        factors = plan_adapter(plain, Outline(parameters={}, layers=layers)).parameters()
        tokens = lora.train_tokens or ()
        rows = sum(map(len, tokens.values())) if isinstance(tokens, dict) else 2 * len(tokens)
        whole = [one for one in self.parameters if any(lies_in(one.name, name) for name in lora.also_train)]
        return [*factors, *whole, *([Parameter("embedding_rows", (rows, self.width))] if rows else [])]


def _adapter_of(model: AnyModelConfig) -> AdapterPlan | LoraConfig:
    """Return a built-in model's exact plan, or else the settings from which to guess one."""
    adapter = model.adapter_plan() if isinstance(model, FamilyConfig) else model.lora
    assert adapter is not None
    return adapter


def bytes_when_frozen(saved: SavedModel, precision: str) -> int:
    """Return the memory of a model that only computes: its matrices stay packed, or as narrow as they can."""
    base = saved.base or saved
    packed, item = base.packed_formats(), 4 if precision == base.stored_in == "fp32" else 2
    shapes = ((packed.get(name), spec.shape) for name, spec in base.stored_specs().items())
    return sum(
        math.prod(form.packed_shape(shape)) if form else item * math.prod(shape) for form, shape in shapes
    )


def count(parameters: list[Parameter]) -> int:
    return sum(math.prod(parameter.shape) for parameter in parameters)


def _size(settings: Any, *names: str) -> int:
    """Return the first of these settings that is a size, or 0. Of one for each layer, the largest counts."""
    for name in names:
        # Transformers refuses an attribute that varies by layer.
        value = vars(settings)[name] if name in vars(settings) else getattr(settings, name, None)
        sizes = [size for size in (value if isinstance(value, list) else [value]) if isinstance(size, int)]
        if max(sizes, default=0) > 0:
            return max(sizes)
    return 0


def _typical_block(settings: Any, width: int) -> Block:
    """Return a transformer's block with the sizes in a config of Transformers. Active experts add up."""
    heads = _size(settings, "num_attention_heads") or 1
    size = _size(settings, "head_dim") or width // heads
    # The library repeats the heads of keys and values for their groups.
    mixer = Attention(
        "self_attn", width, heads=heads, kv_heads=heads, head_size=size, rope=Rope(size, 1.0, None)
    )
    inner = _size(settings, "moe_intermediate_size", "intermediate_size", "ffn_dim", "n_inner") or 4 * width
    active = _size(settings, "num_experts_per_tok") or 1
    norm = Norm("norm", width, 0.0)
    return Block(norm, mixer, norm, MLP("mlp", width, inner * active, gated=True))

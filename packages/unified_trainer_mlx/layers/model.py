"""Builds a language model from its `Architecture`. The modules get their upstream names."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from unified_trainer.engine.recipe import Recipe
from unified_trainer.models import ModelConfig, rwkv7_specs, specs
from unified_trainer.models.forward import (
    BatchContext,
    BlockMixin,
    BlockOutput,
    ModelMixin,
    PerLayer,
    add_layers,
)
from unified_trainer_mlx.layers.attention import Attention
from unified_trainer_mlx.layers.base import Dropout, Linear, build_embedding, build_linear, build_norm
from unified_trainer_mlx.layers.mlp import MLP
from unified_trainer_mlx.layers.rwkv7 import ChannelMix, TimeMix

BUILDERS: dict[type, Callable[[Any, mx.Dtype], nn.Module]] = {
    specs.Linear: build_linear,
    specs.Embedding: build_embedding,
    specs.Norm: build_norm,
    specs.Attention: Attention,
    specs.MLP: MLP,
    rwkv7_specs.TimeMix: TimeMix,
    rwkv7_specs.ChannelMix: ChannelMix,
}
_DTYPES = {"fp32": mx.float32, "bf16": mx.bfloat16, "fp16": mx.float16}


def _builder(dtype: mx.Dtype) -> Callable[[specs.Layer], nn.Module]:
    return lambda spec: BUILDERS[type(spec)](spec, dtype)


class Block(BlockMixin, nn.Module):
    def __init__(self, spec: specs.Block, dropout: float, dtype: mx.Dtype) -> None:
        super().__init__()
        self.spec = spec
        add_layers(self, _builder(dtype), *spec.layers())
        self.dropout = Dropout(dropout)

    def __call__(self, x: mx.array, carry: mx.array | None, inputs: PerLayer, cache: PerLayer) -> BlockOutput:
        mixer_norm, mixer, ffn_norm, ffn = self.sublayers()
        y, carry = mixer(mixer_norm(x), carry, inputs.mixer, cache.mixer)
        x = x + self.dropout(y)
        y, aux_loss = ffn(ffn_norm(x), inputs.ffn, cache.ffn)
        return BlockOutput(x + self.dropout(y), carry, aux_loss)


class LanguageModel(ModelMixin, nn.Module):
    """A model whose linear layers compute in `dtype`, while the residual stream stays in fp32."""

    def __init__(self, spec: specs.Architecture, dtype: mx.Dtype, *, checkpoints_blocks: bool) -> None:
        super().__init__()
        self.spec, self.dtype, self.checkpoints_blocks = spec, dtype, checkpoints_blocks
        if spec.body_name:
            self[spec.body_name] = nn.Module()
        body = self.body()
        add_layers(body, _builder(dtype), spec.embedding, spec.position_embedding)
        body[spec.blocks_name] = [Block(block, spec.dropout, dtype) for block in spec.blocks]
        add_layers(body, _builder(dtype), spec.final_norm)
        add_layers(self, _builder(dtype), spec.head)
        self.dropout = Dropout(spec.dropout)

    def to_logits(self, hidden: mx.array) -> mx.array:
        norm, head = self.norm_and_head()
        return norm(hidden).astype(self.dtype) @ head.weight.astype(self.dtype).T

    def _embed(self, context: BatchContext) -> mx.array:
        tokens, positions, norm = self.embeddings()
        x = tokens(context.input_ids).astype(mx.float32)
        if positions is not None:
            ids = context.position_ids
            if ids is None:
                ids = mx.arange(context.past, context.past + context.length)
            x = x + positions(ids).astype(mx.float32)
        return self.dropout(x if norm is None else norm(x))

    def _run_block(
        self, block: Block, x: mx.array, carry: mx.array | None, inputs: PerLayer, cache: PerLayer
    ) -> BlockOutput:
        """Run a block with dropout keys of its own, so that a second pass repeats its masks."""
        dropouts = [layer for layer in block.modules() if isinstance(layer, Dropout) and layer.is_active]
        keys: Any = mx.random.randint(0, 2**31 - 1, (len(dropouts), 2)).astype(mx.uint32) if dropouts else []

        def run(x: mx.array, carry: mx.array | None = None) -> BlockOutput:
            # Iterating over the keys would split them, on which `mx.compile` fails under a checkpoint.
            for index, dropout in enumerate(dropouts):
                dropout.set_key(keys[index])
            return block(x, carry, inputs, cache)

        if not self.checkpoints_blocks:
            return run(x, carry)
        parameters = block.parameters()

        def run_with(trained: dict[str, Any], *arrays: mx.array) -> dict[str, mx.array]:
            # By the second pass, the engine has taken its tensors back, the frozen ones too.
            block.update(parameters).update(trained)
            return {name: value for name, value in run(*arrays)._asdict().items() if value is not None}

        arrays = [x] if carry is None else [x, carry]
        return BlockOutput(**mx.checkpoint(run_with)(block.trainable_parameters(), *arrays))


def build_model(config: ModelConfig, recipe: Recipe) -> LanguageModel:
    """Build the model. MLX is lazy, so its own initial values are never computed."""
    dtype = _DTYPES[recipe.precision]
    model = LanguageModel(config.architecture(), dtype, checkpoints_blocks=recipe.activation_checkpointing)
    if config.lora:
        adapted = config.lora.choose(config.linear_layers())
        frozen_dtype = _DTYPES.get(config.frozen_dtype, mx.float32)
        model.apply(lambda weight: weight.astype(frozen_dtype) if weight.ndim == 2 else weight).freeze()
        for name, layer in model.named_modules():
            if isinstance(layer, Linear):
                layer.is_frozen = True
                if name in adapted:
                    layer.add_adapter(config.lora)
    return model

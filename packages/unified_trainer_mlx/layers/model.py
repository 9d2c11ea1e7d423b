"""Builds a language model from its `Architecture`. The modules get their upstream names."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from unified_trainer.engine.recipe import Recipe
from unified_trainer.models import ModelConfig, rwkv7_specs, specs
from unified_trainer.models.forward import BatchContext, BlockOutput, ModelCache, PerLayer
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


def _add_layers(parent: nn.Module, dtype: mx.Dtype, *layers: specs.Layer | None) -> None:
    for spec in filter(None, layers):
        parent[spec.name] = BUILDERS[type(spec)](spec, dtype)


class Block(nn.Module):
    def __init__(self, spec: specs.Block, dropout: float, dtype: mx.Dtype) -> None:
        super().__init__()
        self.spec = spec
        _add_layers(self, dtype, *spec.layers())
        self.dropout = Dropout(dropout)

    def prepare(self, context: BatchContext, cache: PerLayer) -> PerLayer:
        mixer, ffn = self[self.spec.mixer.name], self[self.spec.ffn.name]
        return PerLayer(mixer.prepare(context, cache.mixer), ffn.prepare(context, cache.ffn))

    def new_cache(self) -> PerLayer:
        return PerLayer(self[self.spec.mixer.name].new_cache(), self[self.spec.ffn.name].new_cache())

    def __call__(self, x: mx.array, carry: mx.array | None, inputs: PerLayer, cache: PerLayer) -> BlockOutput:
        mixer_norm, mixer, ffn_norm, ffn = (self[name] for name in self.spec.layer_names())
        y, carry = mixer(mixer_norm(x), carry, inputs.mixer, cache.mixer)
        x = x + self.dropout(y)
        y, aux_loss = ffn(ffn_norm(x), inputs.ffn, cache.ffn)
        return BlockOutput(x + self.dropout(y), carry, aux_loss)


class LanguageModel(nn.Module):
    """Its linear layers compute in `dtype`, and the residual stream stays in fp32."""

    def __init__(self, spec: specs.Architecture, dtype: mx.Dtype, *, checkpoints_blocks: bool) -> None:
        super().__init__()
        self.spec, self.dtype, self.checkpoints_blocks = spec, dtype, checkpoints_blocks
        if spec.body_name:
            self[spec.body_name] = nn.Module()
        body = self._body()
        _add_layers(body, dtype, spec.embedding, spec.position_embedding)
        body[spec.blocks_name] = [Block(block, spec.dropout, dtype) for block in spec.blocks]
        _add_layers(body, dtype, spec.final_norm)
        _add_layers(self, dtype, spec.head)
        self.dropout = Dropout(spec.dropout)

    def block_list(self) -> list[Block]:
        return self._body()[self.spec.blocks_name]

    def norm_and_head(self) -> tuple[nn.Module, mx.array]:
        """Return the last norm, and the matrix that then gives the logits."""
        spec, body = self.spec, self._body()
        head = self[spec.head.name] if spec.head else body[spec.embedding.name]
        return body[spec.final_norm.name], head.weight

    def new_cache(self) -> ModelCache:
        return ModelCache([block.new_cache() for block in self.block_list()])

    def hidden_states(
        self, batch: Mapping[str, mx.array], cache: ModelCache | None = None
    ) -> Iterator[BlockOutput]:
        """Yield the output of the embedding, and then that of each block. The cache advances in place."""
        context = BatchContext(batch, cache)
        output = BlockOutput(self._embed(context))
        yield output
        for index, block in enumerate(self.block_list()):
            block_cache = cache.blocks[index] if cache else PerLayer()
            inputs = block.prepare(context, block_cache)
            output = self._run_block(block, output, inputs, block_cache).after(output)
            yield output

    def to_logits(self, hidden: mx.array) -> mx.array:
        norm, matrix = self.norm_and_head()
        return norm(hidden).astype(self.dtype) @ matrix.astype(self.dtype).T

    def _body(self) -> nn.Module:
        return self[self.spec.body_name] if self.spec.body_name else self

    def _embed(self, context: BatchContext) -> mx.array:
        spec, body = self.spec, self._body()
        x = body[spec.embedding.name](context.input_ids).astype(mx.float32)
        if spec.position_embedding:
            positions = context.position_ids
            if positions is None:
                positions = mx.arange(context.past, context.past + context.length)
            x = x + body[spec.position_embedding.name](positions).astype(mx.float32)
        if norm := spec.blocks[0].embedding_norm:
            x = self.block_list()[0][norm.name](x)
        return self.dropout(x)

    def _run_block(self, block: Block, before: BlockOutput, inputs: PerLayer, cache: PerLayer) -> BlockOutput:
        """Run a block with dropout keys of its own, so that a second pass repeats its masks."""
        dropouts = [layer for layer in block.modules() if isinstance(layer, Dropout) and layer.is_active]
        keys: Any = mx.random.randint(0, 2**31 - 1, (len(dropouts), 2)).astype(mx.uint32) if dropouts else []

        def run(hidden: mx.array, carry: mx.array | None = None) -> BlockOutput:
            # Iterating over the keys would split them, on which `mx.compile` fails under a checkpoint.
            for index, dropout in enumerate(dropouts):
                dropout.set_key(keys[index])
            return block(hidden, carry, inputs, cache)

        if not self.checkpoints_blocks:
            return run(before.hidden, before.carry)
        parameters = block.parameters()

        def run_with(trained: dict[str, Any], *arrays: mx.array) -> dict[str, mx.array]:
            # By the second pass, the engine has taken its tensors back, the frozen ones too.
            block.update(parameters).update(trained)
            return {name: value for name, value in run(*arrays)._asdict().items() if value is not None}

        arrays = [before.hidden] if before.carry is None else [before.hidden, before.carry]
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

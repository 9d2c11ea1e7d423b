"""Builds a language model from its `Architecture`. The modules get their upstream names."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from unified_trainer.engine.recipe import Recipe
from unified_trainer.models import ModelConfig, rwkv7_specs, specs
from unified_trainer.models.forward import BatchContext, BlockOutput, ModelCache, PerLayer
from unified_trainer.models.lora import LoraConfig
from unified_trainer_jax.distributed import all_gather
from unified_trainer_jax.layers.attention import Attention
from unified_trainer_jax.layers.base import (
    Linear,
    Rngs,
    build_embedding,
    build_linear,
    build_norm,
    drop,
    position_ids,
)
from unified_trainer_jax.layers.mlp import MLP
from unified_trainer_jax.layers.rwkv7 import ChannelMix, TimeMix

BUILDERS: dict[type, Callable[[Any, DTypeLike], nnx.Module]] = {
    specs.Linear: build_linear,
    specs.Embedding: build_embedding,
    specs.Norm: build_norm,
    specs.Attention: Attention,
    specs.MLP: MLP,
    rwkv7_specs.TimeMix: TimeMix,
    rwkv7_specs.ChannelMix: ChannelMix,
}
_DTYPES = {"fp32": jnp.float32, "bf16": jnp.bfloat16, "fp16": jnp.float16}

jax.tree_util.register_dataclass(ModelCache)


def _add_layers(parent: nnx.Module, dtype: DTypeLike, *layers: specs.Layer | None) -> None:
    for spec in filter(None, layers):
        setattr(parent, spec.name, BUILDERS[type(spec)](spec, dtype))


class Block(nnx.Module):
    def __init__(self, spec: specs.Block, dropout: float, dtype: DTypeLike) -> None:
        self.spec = spec
        _add_layers(self, dtype, *spec.layers())
        self.dropout = nnx.Dropout(dropout)

    def prepare(self, context: BatchContext, cache: PerLayer) -> PerLayer:
        _, mixer, _, ffn = self._layers()
        return PerLayer(mixer.prepare(context, cache.mixer), ffn.prepare(context, cache.ffn))

    def new_cache(self) -> PerLayer:
        _, mixer, _, ffn = self._layers()
        return PerLayer(mixer.new_cache(), ffn.new_cache())

    def __call__(
        self, x: Array, carry: Array | None, inputs: PerLayer, cache: PerLayer, rngs: Rngs
    ) -> BlockOutput:
        mixer_norm, mixer, ffn_norm, ffn = self._layers()
        y, carry = mixer(mixer_norm(x), carry, inputs.mixer, cache.mixer, rngs)
        x = x + drop(self.dropout, y, rngs)
        y, aux_loss = ffn(ffn_norm(x), inputs.ffn, cache.ffn, rngs)
        return BlockOutput(x + drop(self.dropout, y, rngs), carry, aux_loss)

    def _layers(self) -> list[Any]:
        return [getattr(self, name) for name in self.spec.layer_names()]


class LanguageModel(nnx.Module):
    """Its linear layers compute in `dtype`, and the residual stream stays in fp32."""

    gathers_blocks = False
    """True if the blocks are sharded. The backward pass then gathers each again, so none stays whole."""

    def __init__(self, spec: specs.Architecture, dtype: DTypeLike, *, checkpoints_blocks: bool) -> None:
        self.spec, self.dtype, self.checkpoints_blocks = spec, dtype, checkpoints_blocks
        if spec.body_name:
            setattr(self, spec.body_name, nnx.Module())
        body = self._body()
        _add_layers(body, dtype, spec.embedding, spec.position_embedding, spec.final_norm)
        setattr(
            body, spec.blocks_name, nnx.List([Block(block, spec.dropout, dtype) for block in spec.blocks])
        )
        _add_layers(self, dtype, spec.head)
        self.dropout = nnx.Dropout(spec.dropout)

    def block_list(self) -> list[Block]:
        return list(getattr(self._body(), self.spec.blocks_name))

    def norm_and_head(self) -> tuple[Callable[[Array], Array], Array]:
        """Return the last norm, and the matrix [ids, width] that then gives the logits."""
        spec, body = self.spec, self._body()
        norm = getattr(body, spec.final_norm.name)
        if spec.head:
            return norm, getattr(self, spec.head.name).kernel[...].T
        return norm, getattr(body, spec.embedding.name).embedding[...]

    def new_cache(self) -> ModelCache:
        return ModelCache([block.new_cache() for block in self.block_list()])

    def hidden_states(
        self, batch: Mapping[str, Any], cache: ModelCache | None = None, rngs: Rngs = None
    ) -> Iterator[BlockOutput]:
        """Yield the output of the embedding, and then that of each block. The cache advances in place."""
        context = BatchContext(batch, cache)
        output = BlockOutput(drop(self.dropout, self._embed(context), rngs))
        yield output
        for index, block in enumerate(self.block_list()):
            block_cache = cache.blocks[index] if cache else PerLayer()
            inputs = (output.hidden, output.carry, block.prepare(context, block_cache))
            output = self._run_block(block, inputs, block_cache, rngs).after(output)
            yield output

    def to_logits(self, hidden: Array) -> Array:
        norm, matrix = self.norm_and_head()
        x = norm(hidden).reshape(-1, hidden.shape[-1]).astype(self.dtype)
        return (x @ matrix.astype(self.dtype).T).reshape(*hidden.shape[:-1], -1)

    def _body(self) -> nnx.Module:
        return getattr(self, self.spec.body_name) if self.spec.body_name else self

    def _embed(self, context: BatchContext) -> Array:
        spec, body = self.spec, self._body()
        x = getattr(body, spec.embedding.name)(context.input_ids).astype(jnp.float32)
        if spec.position_embedding:
            x = x + getattr(body, spec.position_embedding.name)(position_ids(context)).astype(jnp.float32)
        norm = spec.blocks[0].embedding_norm
        return getattr(self.block_list()[0], norm.name)(x) if norm else x

    def _run_block(
        self, block: Block, inputs: tuple[Any, Any, PerLayer], cache: PerLayer, rngs: Rngs
    ) -> BlockOutput:
        """Run a block with a dropout key of its own, so that a second pass repeats its masks."""

        def run(inputs: tuple[Any, Any, PerLayer], key: Array | None) -> BlockOutput:
            unsharded = block
            if self.gathers_blocks:
                graph, state = nnx.split(block)
                unsharded = nnx.merge(graph, nnx.map_state(lambda _, variable: all_gather(variable), state))
            return unsharded(*inputs, cache, None if key is None else nnx.Rngs(key))

        key = None if rngs is None else rngs()
        if self.checkpoints_blocks and cache.mixer is None:
            return jax.checkpoint(run)(inputs, key)
        if self.gathers_blocks:
            return jax.checkpoint(run, policy=_is_product)(inputs, key)
        return run(inputs, key)


def _is_product(operation: Any, *inputs: Any, **settings: Any) -> bool:
    """Keep only the results of products for the backward pass, since anything else may be a whole matrix."""
    return operation.name == "dot_general"


def build_model(config: ModelConfig, recipe: Recipe) -> LanguageModel:
    """Build an abstract model, which allocates nothing."""

    def build() -> LanguageModel:
        dtype = _DTYPES[recipe.precision]
        model = LanguageModel(
            config.architecture(), dtype, checkpoints_blocks=recipe.activation_checkpointing
        )
        if config.lora:
            adapted = config.lora.choose(config.linear_layers())
            _freeze(model, config.lora, adapted, _DTYPES.get(config.frozen_dtype, jnp.float32))
        return model

    return nnx.eval_shape(build)


def _freeze(model: LanguageModel, lora: LoraConfig, adapted: Collection[str], dtype: DTypeLike) -> None:
    for path, layer in list(nnx.iter_modules(model)):
        for name, weight in list(vars(layer).items()):
            if isinstance(weight, nnx.Param):
                value = weight[...].astype(dtype if weight.ndim == 2 else jnp.float32)
                setattr(layer, name, nnx.Param(value, trainable=False))
        if isinstance(layer, Linear):
            layer.is_frozen = True
            if ".".join(map(str, path)) in adapted:
                layer.add_adapter(lora)

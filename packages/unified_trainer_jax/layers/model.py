"""Builds a language model from its `Architecture`. The modules get their upstream names."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from unified_trainer.engine.recipe import Recipe
from unified_trainer.models import ModelConfig, delta_net, expert_specs, rwkv7_specs, specs
from unified_trainer.models.adapter import AdapterPlan
from unified_trainer.models.forward import (
    BatchContext,
    BlockMixin,
    BlockOutput,
    ModelMixin,
    PerLayer,
    add_layers,
    capped,
)
from unified_trainer_jax.frozen import Matrix, frozen_product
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
from unified_trainer_jax.layers.cache import ChunkCache
from unified_trainer_jax.layers.delta_net import DeltaNet
from unified_trainer_jax.layers.experts import Experts, MixtureOfExperts, ScaledRouter
from unified_trainer_jax.layers.mlp import MLP, gated
from unified_trainer_jax.layers.rwkv7 import ChannelMix, TimeMix
from unified_trainer_jax.layers.stacked import StackedLinear
from unified_trainer_jax.layout import nnx_form
from unified_trainer_jax.loss import RowChange, with_change
from unified_trainer_jax.mesh import all_gather
from unified_trainer_jax.ordering import checkpoint

BUILDERS: dict[type, Callable[[Any, DTypeLike], nnx.Module]] = {
    specs.Linear: build_linear,
    specs.Embedding: build_embedding,
    specs.Norm: build_norm,
    specs.Attention: Attention,
    specs.MLP: MLP,
    delta_net.DeltaNet: DeltaNet,
    expert_specs.Experts: Experts,
    expert_specs.MixtureOfExperts: MixtureOfExperts,
    expert_specs.ScaledRouter: ScaledRouter,
    rwkv7_specs.TimeMix: TimeMix,
    rwkv7_specs.ChannelMix: ChannelMix,
}
_DTYPES = {"fp32": jnp.float32, "bf16": jnp.bfloat16, "fp16": jnp.float16}


def _builder(dtype: DTypeLike) -> Callable[[specs.Layer], nnx.Module]:
    return lambda spec: BUILDERS[type(spec)](spec, dtype)


class Block(BlockMixin, nnx.Module):
    gated = staticmethod(gated)
    state_cache = ChunkCache

    def __init__(self, spec: specs.Block, dropout: float, dtype: DTypeLike) -> None:
        self.spec = spec
        add_layers(self, _builder(dtype), *spec.layers())
        self.dropout = nnx.Dropout(dropout)
        if spec.output_scale_name:
            setattr(self, spec.output_scale_name, nnx.Param(jnp.ones(1), trainable=False))

    def __call__(self, x: Array, carry: Any, inputs: PerLayer, cache: PerLayer, rngs: Rngs) -> BlockOutput:
        return self.run(x, carry, inputs, cache, lambda y: drop(self.dropout, y, rngs), rngs)


class LanguageModel(ModelMixin, nnx.Module):
    """A model whose linear layers compute in `dtype`, while the residual stream stays in fp32."""

    gathers_blocks = False
    """True if the blocks are sharded. The backward pass then gathers each again, so none stays whole."""
    multiply = staticmethod(frozen_product)
    """The product with the head outside the loss. Decoding sets its own."""

    def __init__(self, spec: specs.Architecture, dtype: DTypeLike, *, checkpoints_blocks: bool) -> None:
        self.spec, self.dtype, self.checkpoints_blocks = spec, dtype, checkpoints_blocks
        if spec.body_name:
            setattr(self, spec.body_name, nnx.Module())
        body = self.body()
        add_layers(body, _builder(dtype), *spec.input_layers(), spec.final_norm)
        setattr(
            body, spec.blocks_name, nnx.List([Block(block, spec.dropout, dtype) for block in spec.blocks])
        )
        add_layers(self, _builder(dtype), spec.head)
        self.dropout = nnx.Dropout(spec.dropout)

    def head_matrix(self) -> Matrix:
        """Return the matrix [ids, width] that gives the logits."""
        return self.norm_and_head()[1].matrix()

    def head_change(self) -> RowChange | None:
        """Return how the rows that train differ from those of a frozen head."""
        _, head = self.norm_and_head()
        if not hasattr(head, "token_rows"):
            return None
        ids = jnp.array(head.token_ids)
        return RowChange(ids, head.token_rows[...] - head.matrix().rows(ids))

    def to_logits(self, hidden: Array) -> Array:
        x = self.head_input(hidden).reshape(-1, hidden.shape[-1]).astype(self.dtype)
        logits = with_change(self.multiply(x, self.head_matrix()), x, self.head_change())
        return capped(jnp, logits.reshape(*hidden.shape[:-1], -1), self.spec.logit_cap)

    def first_states(self, context: BatchContext) -> tuple[Array, Sequence[Array]]:
        """Return what the first block takes, and each block's own embedding if the model has such."""
        x = self._embed(context)
        return x, self._layer_inputs(context.input_ids, x)

    def _look_up(self, embedding: Any, ids: Array) -> Array:
        rows = embedding.matrix().rows(ids)
        if not hasattr(embedding, "token_rows"):
            return rows
        is_token = ids[..., None] == np.array(embedding.token_ids)
        return jnp.where(
            is_token.any(-1, keepdims=True), embedding.token_rows[...][is_token.argmax(-1)], rows
        )

    def _unstack(self, x: Array, axis: int) -> Sequence[Array]:
        return jnp.unstack(x, axis=axis)

    def _embed(self, context: BatchContext, rngs: Rngs = None) -> Array:
        _, positions, norm = self.embeddings()
        x = self.token_embeddings(context.input_ids, self.spec.embedding)
        if positions is not None:
            x = x + self._look_up(positions, position_ids(context))
        return drop(self.dropout, x if norm is None else norm(x), rngs)

    def _run_block(
        self,
        block: Block,
        x: Array,
        carry: Any,
        inputs: PerLayer,
        cache: PerLayer,
        rngs: Rngs = None,
    ) -> BlockOutput:
        """Run a block with a dropout key of its own, so that a second pass repeats its masks."""
        key = None if rngs is None else rngs()
        if not (self.checkpoints_blocks or self.gathers_blocks):
            return block(x, carry, inputs, cache, None if key is None else nnx.Rngs(key))
        graph, state = nnx.split(block)

        def run(x: Array, others: Any, constants: Any) -> BlockOutput:
            (carry, state), (inputs, key) = others, constants
            if self.gathers_blocks:
                state = nnx.map_state(lambda _, variable: all_gather(variable), state)
            return nnx.merge(graph, state)(x, carry, inputs, cache, None if key is None else nnx.Rngs(key))

        recomputed = checkpoint(run) if self.checkpoints_blocks else jax.checkpoint(run, policy=_is_product)
        return recomputed(x, (carry, state), (inputs, key))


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
        if plan := config.adapter_plan(recipe.packed):
            _freeze(model, plan, _DTYPES.get(config.frozen_dtype, jnp.float32), trains=bool(config.lora))
        return model

    return nnx.eval_shape(build)


def _freeze(model: LanguageModel, plan: AdapterPlan, dtype: DTypeLike, *, trains: bool) -> None:
    """Freeze all that the plan leaves out. Unless it trains, a model is laid out to decode fastest."""
    layers: dict[Any, Any] = {tuple(map(str, path)): layer for path, layer in nnx.iter_modules(model)}
    for path, layer in layers.items():
        for leaf, weight in list(vars(layer).items()):
            if not isinstance(weight, nnx.Param):
                continue
            stored = nnx_form((*path, leaf), weight.shape, layers).name
            if format := plan.packed.get(stored):
                rows = jnp.zeros(format.packed_shape(plan.outline.parameters[stored].shape), jnp.uint8)
                delattr(layer, leaf)
                layer.format, layer.weight = format, nnx.Param(rows, trainable=False)
            elif stored not in plan.whole:
                value = weight[...].astype(dtype if plan.outline.parameters[stored].role else jnp.float32)
                if leaf == "kernel" and not trains:
                    delattr(layer, leaf)
                    layer.weight = nnx.Param(value.T, trainable=False)
                else:
                    setattr(layer, leaf, nnx.Param(value, trainable=False))
        name = ".".join(path)
        if f"{name}.weight" in plan.whole:
            continue
        if isinstance(layer, Linear | StackedLinear):
            layer.is_frozen = True
        if name in plan.layers:
            layer.add_adapter(plan.layers[name])
        if name in plan.rows:
            layer.token_ids, layer.token_rows = plan.rows[name], nnx.Param(jnp.zeros(plan.rows_shape(name)))

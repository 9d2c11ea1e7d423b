"""The compiled programs of decoding: the embedding, each kind of block, and the head with its readout.

A deep model has few kinds of blocks, so it compiles as quickly as a shallow one.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Sharding

from unified_trainer.engine.decoder import ArrayOps, Readout
from unified_trainer.models import specs
from unified_trainer.models.forward import BatchContext, PerLayer
from unified_trainer_jax import device
from unified_trainer_jax.few_rows import cpu_compiler_options, decoding_product, sharded_product
from unified_trainer_jax.layers.cache import Cache, Placement
from unified_trainer_jax.layers.model import Block, LanguageModel
from unified_trainer_jax.model_graph import ModelGraph
from unified_trainer_jax.tensors import Tensors

_MAGNITUDES = ".lora_magnitude_vector"


def _largest(x: Array, count: int) -> Array:
    return x.max(-1, keepdims=True) if count == 1 else jax.lax.top_k(x, count)[0]


_OPS = ArrayOps(jnp, _largest, partial(jnp.take_along_axis, axis=-1))


class BlockPlan(NamedTuple):
    """How one block is run."""

    kind: int
    """The index of the first block that differs from it only in its weights."""
    cache: int
    """The index of the block whose cache it uses: its own, unless it shares keys and values."""
    names: Mapping[str, str]
    """The name of each of its tensors, by that of the same tensor in the block `kind`."""


class Programs:
    """A model's programs, which all its decoders share. They take the weights as arguments.

    `compile` is the engine's `jax.jit`. With a `sharding`, all results lie on its devices.
    """

    def __init__(
        self,
        graph: ModelGraph,
        model: LanguageModel,
        compile: Callable[..., Callable[..., Any]],
        sharding: Sharding | None = None,
    ) -> None:
        self._graph, self._sharding = graph, sharding
        self._is_sharded = sharding is not None and sharding.num_devices > 1
        self.blocks = _plan_blocks(model, graph)
        self.empty_caches = [_empty_caches(block) for block in model.block_list()]
        self.weights_per_block = sum(math.prod(one.shape) for one in model.spec.parameters()) // len(
            self.blocks
        )
        in_blocks = {name for block in self.blocks for name in block.names.values()}
        if norm := model.spec.blocks[0].embedding_norm:
            in_blocks = {
                name for name in in_blocks if not name.startswith(f"{_prefix(model, 0)}{norm.name}.")
            }
        self.outer_names = [name for name in graph.layout.native if name not in in_blocks]
        """The tensors that the embedding and the head may read."""
        compile = partial(compile, out_shardings=sharding) if sharding else compile
        if device.device_info().kind == "cpu":
            compile = partial(compile, compiler_options=cpu_compiler_options())
        self.embed = compile(self._embed)
        self.run_block = compile(self._run_block, static_argnums=0, donate_argnums=1)
        self.read_out = compile(self._read_out, static_argnums=(0, 1))
        self._gain = compile(lambda layer: layer.gain(layer.lora_magnitude_vector[...]))
        self.grow = compile(_grow, static_argnums=(1, 2))
        self.take_row = compile(_take_row)
        self.put_row = compile(_put_row, donate_argnums=0)

    def with_gains(self, tensors: Tensors) -> Tensors:
        """Return the tensors with DoRA's gains in the place of its magnitudes, as the programs take them."""
        if not (names := [name for name in tensors if name.endswith(_MAGNITUDES)]):
            return tensors
        layers = self._graph.layers(self._graph.merge(tensors))
        return tensors | {name: self._gain(layers[name.removesuffix(_MAGNITUDES)]) for name in names}

    def _model(self, tensors: Tensors) -> LanguageModel:
        """Return a model that has only these tensors."""
        model: LanguageModel = self._graph.merge(tensors)
        model.set_attributes(
            is_decoding=True, multiply=sharded_product if self._is_sharded else decoding_product
        )
        return model

    def _embed(self, tensors: Tensors, tokens: Array, placement: Placement) -> tuple[Any, ...]:
        """Return the embedding, each block's own if it has one, each kind's inputs, and the placement."""
        model, kinds = self._model(tensors), {block.kind for block in self.blocks}
        batch = {"input_ids": tokens, "position_ids": placement.positions(tokens.shape[1])}
        context, blocks = BatchContext(batch, None), model.block_list()
        inputs = {kind: blocks[kind].prepare(context, PerLayer()) for kind in kinds}
        return *model.first_states(context), inputs, placement

    def _run_block(
        self,
        kind: int,
        arrays: PerLayer,
        tensors: Tensors,
        x: Array,
        carry: Any,
        inputs: PerLayer,
        placement: Placement,
    ) -> tuple[PerLayer, Array, Any]:
        if self._is_sharded:  # Experts are gathered once, or each turn of their loop would do that.
            stacked = {name: tensor for name, tensor in tensors.items() if tensor.ndim == 3}
            tensors = tensors | jax.lax.with_sharding_constraint(stacked, self._sharding)
        caches = PerLayer(*(Cache(dict(own), placement) if own else None for own in arrays))
        x, carry, _ = self._model(tensors).block_list()[kind](x, carry, inputs, caches, None)
        return PerLayer(*(cache.arrays if cache else {} for cache in caches)), x, carry

    def _read_out(self, readout: Readout, tokens: int, tensors: Tensors, x: Array, *arrays: Array) -> Array:
        return readout(_OPS, self._model(tensors).to_logits(x[:, :tokens]).astype(jnp.float32), *arrays)


def _prefix(model: LanguageModel, index: int) -> str:
    return f"{model.spec.body_name}.{model.spec.blocks_name}.{index}.".removeprefix(".")


def _plan_blocks(model: LanguageModel, graph: ModelGraph) -> list[BlockPlan]:
    structures = [_structure(block) for block in model.block_list()]
    plans = []
    stored_by: dict[str | None, int] = {}
    for index, block in enumerate(model.spec.blocks):
        cache, kind = index, structures.index(structures[index])
        if isinstance(block.mixer, specs.Attention):
            cache = stored_by[block.mixer.reuses_kv] if block.mixer.reuses_kv else index
            stored_by[block.mixer.stores_kv] = index
        own, first = _prefix(model, index), _prefix(model, kind)
        names = {first + name.removeprefix(own): name for name in graph.layout.native if name.startswith(own)}
        plans.append(BlockPlan(kind, cache, names))
    return plans


def _structure(block: Block) -> tuple[Any, ...]:
    """Return all that a block computes with, but its weights.

    The modules stand in for the specs of its two layers, whose initial values may depend on the depth.
    """
    spec = block.spec
    modules = [nnx.graphdef(block.layer(layer)) for layer in spec.layers()]
    return vars(spec) | {"mixer": spec.mixer.name, "ffn": spec.ffn.name}, modules


def _empty_caches(block: Block) -> PerLayer:
    return PerLayer(block.layer(block.spec.mixer).new_cache(), block.layer(block.spec.ffn).new_cache())


def _grow(array: Array, rows: int, capacity: int) -> Array:
    more = [(0, rows - len(array)), (0, capacity - array.shape[1])]
    return jnp.pad(array, more + [(0, 0)] * (array.ndim - 2))


def _take_row(arrays: PerLayer, row: Array) -> PerLayer:
    return jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, row, 1), arrays)


def _put_row(arrays: PerLayer, saved: PerLayer, row: Array) -> PerLayer:
    return jax.tree.map(
        lambda array, own: jax.lax.dynamic_update_slice_in_dim(array, own, row, 0), arrays, saved
    )

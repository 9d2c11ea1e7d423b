"""The part of a forward pass that all backends share: what passes between layers, and the block loop.

The two layers of a block are native modules with these methods:

    prepare(context, cache) -> inputs      its mask, say, computed once outside the block
    new_cache() -> cache                   what it keeps of earlier tokens, which a call advances in place
    mixer(x, carry, inputs, cache) -> (y, carry)
    ffn(x, inputs, cache) -> (y, `Auxiliary` or None)
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from unified_trainer.models.chunk_state import PREVIOUS_SEGMENT, STATE, BlockState
from unified_trainer.models.specs import Activation, Architecture, Block, Embedding, Layer, Norm
from unified_trainer.models.wkv7 import RecurrentState
from unified_trainer.utils.trees import map_leaves

Array = Any
LAYER_INPUT = "layer input"
"""The key of a block's own embedding in the carry."""
_INNER_CARRY = "inner carry"
"""The key of the mixers' carry, in one that also has a block's `STATE`."""


class PerLayer(NamedTuple):
    """A value for each of a block's two layers."""

    mixer: Any = None
    ffn: Any = None


class Auxiliary(NamedTuple):
    """What a block adds to training besides its output."""

    loss: Array
    """A scalar whose gradient is added to that of the loss. The loss that is logged stays without it."""
    metrics: Mapping[str, Array] = {}
    """Means over the targets. Those of all blocks are stacked."""


class BlockOutput(NamedTuple):
    hidden: Array
    carry: Any = None
    """Differentiable values that mixers pass to later blocks: one array, or several by their names."""
    auxiliary: tuple[Auxiliary, ...] = ()


@dataclass
class ModelCache:
    """The state that a model keeps of the tokens that it has seen."""

    blocks: list[PerLayer]
    length: Any = 0
    last_segment: Array | None = None


class BatchContext:
    """The positions of one call's tokens: in their rows, in their documents, and after cached ones."""

    def __init__(self, batch: Mapping[str, Array], cache: ModelCache | None) -> None:
        self.batch = batch
        self.input_ids = batch["input_ids"]
        self.length = self.input_ids.shape[1]
        self.past = cache.length if cache else 0
        self.position_ids = batch.get("position_ids")
        self.segment_ids = batch.get("segment_ids")
        self.host_segment_ids = batch.get("host_segment_ids")
        """`segment_ids` as NumPy, from an engine that plans its attention on the host."""
        self.previous_segment = cache.last_segment if cache else None
        if PREVIOUS_SEGMENT in batch:
            self.previous_segment = batch[PREVIOUS_SEGMENT][:, None]
        self._computed: dict[Hashable, Any] = {}
        if cache:
            cache.length = self.past + self.length
            if self.segment_ids is not None:
                cache.last_segment = self.segment_ids[:, -1:]

    def once(self, compute: Callable[..., Any], *options: Hashable) -> Any:
        """Return `compute(self, *options)`. All layers that ask with the same options share one result."""
        key = (compute, *options)
        if key not in self._computed:
            self._computed[key] = compute(self, *options)
        return self._computed[key]

    def document_starts(self, xp: Any) -> Array | None:
        """Return [rows, tokens], true where a token's document is not that of the token before it."""
        if self.segment_ids is None:
            return None
        first = self.segment_ids[:, :1] if self.previous_segment is None else self.previous_segment
        return self.segment_ids != xp.concatenate([first, self.segment_ids[:, :-1]], 1)


def add_layers(parent: object, build: Callable[[Any], object], *layers: Layer | None) -> None:
    """Give a module a child for each spec, under the spec's name."""
    for spec in filter(None, layers):
        setattr(parent, spec.name, build(spec))


class BlockMixin:
    """A backend's block adds `gated`, which gives `activation(gate) * up`."""

    spec: Block
    gated: Callable[[Activation, Array, Array], Array]
    state_cache: Callable[..., Any] = RecurrentState
    """Makes a layer's cache of its part of a `BlockState`."""

    def layer(self, spec: Layer) -> Any:
        return getattr(self, spec.name)

    def prepare(self, context: BatchContext, cache: PerLayer) -> PerLayer:
        """Return the inputs of the two layers. Experts beside an MLP take its place, since it needs none."""
        ffn = self.spec.side_experts.experts if self.spec.side_experts else self.spec.ffn
        mixer_inputs = self.layer(self.spec.mixer).prepare(context, cache.mixer)
        return PerLayer(mixer_inputs, self.layer(ffn).prepare(context, cache.ffn))

    def run(
        self,
        x: Array,
        carry: Any,
        inputs: PerLayer,
        cache: PerLayer,
        drop: Callable[[Array], Array],
        *extra: Any,
    ) -> BlockOutput:
        """Compute the block. Every layer with matrices also gets the `extra` arguments."""
        if isinstance(carry, dict) and STATE in carry:
            return self._run_chunk(x, carry, inputs, drop, *extra)
        spec, layer = self.spec, self.layer

        def add(x: Array, y: Array, norm: Norm | None) -> Array:
            y = drop(layer(norm)(y) if norm else y)
            return x + (y if spec.residual_scale == 1 else y * spec.residual_scale)

        y, carry = layer(spec.mixer)(layer(spec.mixer_norm)(x), carry, inputs.mixer, cache.mixer, *extra)
        x = add(x, y, spec.mixer_output_norm)
        y, auxiliary = layer(spec.ffn)(layer(spec.ffn_norm)(x), inputs.ffn, cache.ffn, *extra)
        if side := spec.side_experts:
            logits, scales = layer(side.router)(x, *extra)
            routed, auxiliary = layer(side.experts)(
                layer(side.input_norm)(x), logits, scales, inputs.ffn, *extra
            )
            y = layer(side.mlp_norm)(y) + layer(side.output_norm)(routed)
        x = add(x, y, spec.ffn_output_norm)
        if own := spec.layer_input:
            carry = dict(carry)
            y = self.gated("gelu", layer(own.gate)(x, *extra), carry.pop(LAYER_INPUT))
            x = add(x, layer(own.projection)(y, *extra), own.norm)
        if spec.output_scale_name:
            x = x * getattr(self, spec.output_scale_name)[...]
        return BlockOutput(x, carry, () if auxiliary is None else (auxiliary,))

    def _run_chunk(self, x: Array, carry: dict[str, Any], inputs: PerLayer, *more: Any) -> BlockOutput:
        """Compute a chunk of a long row. Its state goes in and out in the carry, which checkpoints follow."""
        before: BlockState = carry[STATE]
        caches = {layer: self.state_cache(**arrays) for layer, arrays in before.items()}
        output = self.run(x, carry.get(_INNER_CARRY), inputs, PerLayer(**caches), *more)
        after = {layer: {name: getattr(caches[layer], name) for name in before[layer]} for layer in before}
        # torch 2.11 cannot compile a block that returns the result of `_replace`.
        return BlockOutput(output.hidden, {STATE: after, _INNER_CARRY: output.carry}, output.auxiliary)


class ModelMixin:
    """A backend's model adds four methods. Those that compute get the `options` of `hidden_states`."""

    spec: Architecture
    _look_up: Callable[[Any, Array], Array]
    """Takes an embedding and ids, and gives the rows in fp32."""
    _unstack: Callable[[Array, int], Sequence[Array]]
    _embed: Callable[..., Array]
    _run_block: Callable[..., BlockOutput]

    def body(self) -> Any:
        """Return the module that holds all but the head."""
        return getattr(self, self.spec.body_name) if self.spec.body_name else self

    def block_list(self) -> list[Any]:
        return list(getattr(self.body(), self.spec.blocks_name))

    def embeddings(self) -> tuple[Any, Any, Any]:
        """Return the embedding of tokens, that of positions, and their norm. The last two may be None."""
        body, positions, norm = self.body(), self.spec.position_embedding, self.spec.blocks[0].embedding_norm
        return (
            getattr(body, self.spec.embedding.name),
            getattr(body, positions.name) if positions else None,
            getattr(self.block_list()[0], norm.name) if norm else None,
        )

    def norm_and_head(self) -> tuple[Any, Any]:
        """Return the last norm, and the linear layer or tied embedding whose matrix then gives the logits."""
        head = getattr(self, self.spec.head.name) if self.spec.head else self.embeddings()[0]
        return getattr(self.body(), self.spec.final_norm.name), head

    def head_input(self, hidden: Array) -> Array:
        """Return what the head's matrix multiplies."""
        x = self.norm_and_head()[0](hidden)
        return x if self.spec.logit_scale == 1 else x * self.spec.logit_scale

    def token_embeddings(self, input_ids: Array, spec: Embedding) -> Array:
        x = self._look_up(getattr(self.body(), spec.name), input_ids)
        return x if spec.scale == 1 else x * spec.scale

    def new_cache(self) -> ModelCache:
        """Return an empty cache. Each call that is given it goes on from it, and advances it in place."""
        layers = ((block.layer(block.spec.mixer), block.layer(block.spec.ffn)) for block in self.block_list())
        return ModelCache([PerLayer(mixer.new_cache(), ffn.new_cache()) for mixer, ffn in layers])

    def hidden_states(
        self, batch: Mapping[str, Array], cache: ModelCache | None = None, **options: Any
    ) -> Iterator[BlockOutput]:
        """Yield the output of the embedding, and then that of each block, with all `Auxiliary` so far.

        A batch with a `STATE` is a chunk of longer rows, and goes on from that.
        """
        context = BatchContext(batch, cache)
        output = BlockOutput(self._embed(context, **options))
        yield output
        layer_inputs = self._layer_inputs(context.input_ids, output.hidden, **options)
        if (state := batch.get(STATE)) is not None:
            state.after = []
        for index, block in enumerate(self.block_list()):
            x, carry, earlier = output
            if state is not None:
                carry = {STATE: state.before[index]} | ({} if carry is None else {_INNER_CARRY: carry})
            if layer_inputs:
                carry = {**(carry or {}), LAYER_INPUT: layer_inputs[index]}
            caches = cache.blocks[index] if cache else PerLayer()
            output = self._run_block(block, x, carry, block.prepare(context, caches), caches, **options)
            if state is not None:  # A copy, since a view of the last input would keep all of the chunk's.
                state.after.append(map_leaves(lambda array: array * 1, output.carry[STATE]))
                output = output._replace(carry=output.carry[_INNER_CARRY])
            output = output._replace(auxiliary=earlier + output.auxiliary)
            yield output

    def _layer_inputs(self, input_ids: Array, x: Array, **options: Any) -> Sequence[Array]:
        """Return each block's own embedding of the tokens, if the model has such."""
        if (spec := self.spec.layer_embedding) is None:
            return ()
        projection, norm = (getattr(self.body(), layer.name) for layer in (spec.projection, spec.norm))
        by_block = (*input_ids.shape, -1, spec.norm.width)
        projected = norm(projection(x, **options).reshape(by_block) * x.shape[-1] ** -0.5)
        looked_up = self.token_embeddings(input_ids, spec.embedding).reshape(by_block)
        return self._unstack((projected + looked_up) * 0.5**0.5, 2)


def capped(xp: Any, logits: Array, cap: float | None) -> Array:
    """Return the logits under an `Architecture.logit_cap`."""
    return logits if cap is None else xp.tanh(logits / cap) * cap

"""The part of a forward pass that all backends share: what passes between layers, and the block loop.

The two layers of a block are native modules with these methods:

    prepare(context, cache) -> inputs      its mask, say, computed once outside the block
    new_cache() -> cache                   what it keeps of earlier tokens, which a call advances in place
    mixer(x, carry, inputs, cache) -> (y, carry)
    ffn(x, inputs, cache) -> (y, auxiliary loss or None)
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from unified_trainer.models.specs import Architecture, Block, Layer

Array = Any


class PerLayer(NamedTuple):
    """A value for each of a block's two layers."""

    mixer: Any = None
    ffn: Any = None


class BlockOutput(NamedTuple):
    hidden: Array
    carry: Array | None = None
    """A differentiable value that a mixer passes to later blocks, such as the first block's values."""
    aux_loss: Array | None = None
    """A scalar whose gradient is added to that of the loss. The loss that is logged stays without it."""


@dataclass
class ModelCache:
    """The state that a model keeps of the tokens that it has seen."""

    blocks: list[PerLayer]
    length: Any = 0
    last_segment: Array | None = None


class BatchContext:
    """The positions of one call's tokens: in their rows, in their documents, and after cached ones."""

    def __init__(self, batch: Mapping[str, Array], cache: ModelCache | None) -> None:
        self.input_ids = batch["input_ids"]
        self.length = self.input_ids.shape[1]
        self.past = cache.length if cache else 0
        self.position_ids = batch.get("position_ids")
        self.segment_ids = batch.get("segment_ids")
        self.host_segment_ids = batch.get("host_segment_ids")
        """`segment_ids` as NumPy, from an engine that plans its attention on the host."""
        self.previous_segment = cache.last_segment if cache else None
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
    spec: Block

    def sublayers(self) -> list[Any]:
        """Return the mixer's norm, the mixer, the feed-forward layer's norm, and that layer."""
        spec = self.spec
        return [getattr(self, layer.name) for layer in (spec.mixer_norm, spec.mixer, spec.ffn_norm, spec.ffn)]


class ModelMixin:
    """A backend's model adds `_embed` and `_run_block`, which get the `options` of `hidden_states`."""

    spec: Architecture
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

    def new_cache(self) -> ModelCache:
        """Return an empty cache. Each call that is given it goes on from it, and advances it in place."""
        layers = (block.sublayers() for block in self.block_list())
        return ModelCache([PerLayer(mixer.new_cache(), ffn.new_cache()) for _, mixer, _, ffn in layers])

    def hidden_states(
        self, batch: Mapping[str, Array], cache: ModelCache | None = None, **options: Any
    ) -> Iterator[BlockOutput]:
        """Yield the output of the embedding, and then that of each block, with the auxiliary loss so far."""
        context = BatchContext(batch, cache)
        output = BlockOutput(self._embed(context, **options))
        yield output
        for index, block in enumerate(self.block_list()):
            _, mixer, _, ffn = block.sublayers()
            caches = cache.blocks[index] if cache else PerLayer()
            inputs = PerLayer(mixer.prepare(context, caches.mixer), ffn.prepare(context, caches.ffn))
            aux_loss = output.aux_loss
            output = self._run_block(block, output.hidden, output.carry, inputs, caches, **options)
            if aux_loss is not None:
                output = output._replace(
                    aux_loss=aux_loss if output.aux_loss is None else aux_loss + output.aux_loss
                )
            yield output

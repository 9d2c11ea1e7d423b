"""Estimates a run's peak memory on one device, from the specs of its blocks and its backend's `Footprint`."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import NamedTuple

from unified_trainer.config.schema import TOKENIZER_SIZES, RunConfig
from unified_trainer.engine.decoder import cache_capacity
from unified_trainer.engine.device import DeviceInfo
from unified_trainer.engine.footprint import MIB, Footprint
from unified_trainer.engine.long_rows import chunk_width
from unified_trainer.engine.recipe import Recipe
from unified_trainer.engine.targets import can_share_prefix, chunk_size
from unified_trainer.jobs.memory.sizes import ModelSizes, count
from unified_trainer.models import ModelConfig
from unified_trainer.models.chunk_state import is_recurrent
from unified_trainer.models.outline import block_of
from unified_trainer.models.parameter import Parameter
from unified_trainer.models.specs import Block, parameters_of

_ITEM_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}
_MORE_LOGITS = {"next_token": 0, "distill": 8}
"""The copies of a chunk's logits that an objective's formula adds. The others add 3."""
_ROW_BYTES = 128
"""What a token of a long row takes outside its chunk: the fields of its batch, and of those read ahead."""
_TOKENIZER_BYTES, _BYTES_PER_ID, _TORCH_BYTES = 44 * MIB, 700, 225 * MIB
"""What a tokenizer of Transformers takes on the host: the library, its vocabulary, and torch's import."""


class DecodeLoad(NamedTuple):
    """What one task, or the samples, give a decoder to do."""

    sequences: int
    longest: int
    rows: int | None = None
    """How many are decoded at a time. None is `evaluation.decode_batch_size`."""


class Estimate(NamedTuple):
    """The bytes on one device at a run's peak."""

    weights: int
    frozen_model: int
    optimizer: int
    """The optimizer's state and the EMA."""
    gradients: int
    activations: int
    reused: int
    """Below zero: the gradients grow into the memory of the activations that the backward pass frees."""
    temporaries: int
    """A chunk of logits, and the copies that the loss, the update and a save make."""
    caches: int
    """What decoding takes at an evaluation, beyond the memory that a step has freed."""
    framework: int
    tokenizer: int

    @property
    def total(self) -> int:
        return sum(self)

    def scaled(self, factor: float) -> float:
        """Return the total, with a factor on all but the weights and the optimizer, which are exact."""
        exact = self.weights + self.frozen_model + self.optimizer
        return exact + factor * (self.total - exact)


def state_bytes(config: RunConfig, trained: int) -> int:
    """Return the bytes of the optimizer's state and the EMA, if nothing is known of the shapes."""
    recipe = Recipe.for_run(config)
    return 4 * trained * (len(recipe.slots_of(config.optimizer.name)) + len(recipe.weight_groups) - 1)


def micro_batch_rows(config: RunConfig) -> int:
    rows = config.training.rows_at_a_time
    if config.objective.type == "grpo":
        rows, _ = config.objective.micro_batch_shape(config.training.micro_batch_size)
    return min(rows, _rows_per_device(config))


def full_length(config: RunConfig) -> int:
    """Return the tokens of the longest row that a run may have. One of replies holds several."""
    objective, seq_len = config.objective, config.data.seq_len
    if objective.type != "grpo":
        return 2 * seq_len if objective.reads == "pairs" else seq_len
    _, replies = objective.micro_batch_shape(config.training.micro_batch_size)
    # A recurrent layer keeps much of a prompt for each reply.
    is_shared = isinstance(config.model, ModelConfig) and can_share_prefix(config.model.architecture())
    return seq_len + (replies - 1) * (objective.max_tokens if is_shared else seq_len)


def chunk_tokens(config: RunConfig) -> int | None:
    """Return the most tokens in a chunk of a run's rows, or None if they all stay whole."""
    limit, longest, model = config.training.resolved_chunk_length, full_length(config), config.model
    if not (
        limit and limit < longest and isinstance(model, ModelConfig) and is_recurrent(model.architecture())
    ):
        return None
    return chunk_width(longest, limit) if config.objective.reads == "tokens" else limit  # Replies vary.


def _rows_per_device(config: RunConfig) -> int:
    return -(-config.training.batch_size // config.parallel.devices)


@dataclass
class Estimator:
    """The arithmetic for one config, with rows of `length` tokens."""

    config: RunConfig
    sizes: ModelSizes
    device: DeviceInfo
    footprint: Footprint
    length: int
    local_devices: int = 1
    """The devices of one process, which share what it takes on the host."""
    loads: Sequence[DecodeLoad] = ()
    frozen_bytes: int = 0

    def __post_init__(self) -> None:
        self._has_adapter = self.config.model.has_adapter
        self._trained = self.sizes.adapters(self.config.model) if self._has_adapter else self.sizes.parameters
        self._packed = self.sizes.packed_for(self.config.model)
        self._precision = self.config.training.resolved_precision
        self._item = _ITEM_BYTES[self._precision]
        self._shards = self.config.parallel.shard_count
        self._chunk = chunk_tokens(self.config)
        self.width = min(self.length, self._chunk or self.length)
        """The tokens of a row that are computed at a time."""
        self.chunks = -(-self.length // self.width)
        self._tokens = micro_batch_rows(self.config) * self.width
        self._group = 4 * count(self._trained) / self._shards
        """The bytes of the trained weights, and so of their gradients and of each full slot."""

    def estimate(self) -> Estimate:
        """Return the parts of the peak. It lies in the backward pass, or in the update or a save."""
        footprint, optimizer = self.footprint, self._optimizer_state()
        activations, gradients, reused = self._activations() + self._between_chunks(), self._group, 0.0
        # They outlast a micro-batch or a chunk.
        if micro_batch_rows(self.config) < _rows_per_device(self.config) or self._chunk:
            gradients *= 1 + footprint.gradient_copies
        else:
            reused = footprint.reuses_activations * min(gradients, activations)
        temporaries = self._loss() + self._gathered() + footprint.update_copies * (self._group + optimizer)
        if self.device.shares_host_memory:  # No step runs while a base loads, or a save copies.
            copy = max(self.saved_at_once(), self._loaded_at_once())
            temporaries = max(temporaries, copy - gradients - activations + reused)
        caches = max(0, max(map(self._caches, self.loads), default=0) - activations)
        weights, libraries = self._group + self._frozen(), (self._framework(), self._tokenizer())
        parts = optimizer, gradients, activations, -reused, temporaries, caches, *libraries
        return Estimate(round(weights), self.frozen_bytes, *map(round, parts))

    def saved_at_once(self) -> float:
        """Return the bytes that a save copies to the host: one group, or in the background all."""
        return self._group + (self._optimizer_state() if self.config.checkpoint.save_async else 0)

    def _caches(self, load: DecodeLoad) -> float:
        """Return the bytes of a decoder's rows, and of one more for a common prefix."""
        config = self.config
        assert config.model.type != "custom"
        processes = 1 if self._shards > 1 else config.parallel.devices // self.local_devices
        rows = 1 + min(load.rows or config.evaluation.decode_batch_size, -(-load.sequences // processes))
        tokens = cache_capacity(min(load.longest, config.model.context_length or load.longest))
        layers = [layer for block in self.sizes.blocks for layer in block.activations()]
        kept = [
            min(tokens, one.window or tokens) if self.footprint.trims_caches else tokens for one in layers
        ]
        cached = self.sizes.kv_share * sum(
            one.cached * count for one, count in zip(layers, kept, strict=True)
        )
        return rows * (self._item * cached + 4 * sum(layer.state for layer in layers))

    def _loaded_at_once(self) -> int:
        return max(map(self._frozen_bytes, self.sizes.parameters), default=0) if self._has_adapter else 0

    def _optimizer_state(self) -> float:
        settings = self.config.optimizer.model_copy(update={"adamw_layers": ()})
        recipe = Recipe.create(self._trained, settings, self.config.training)
        sizes = {parameter.name: count([parameter]) for parameter in self._trained}
        slots = sum(sizes[name] for slot in recipe.slots for name in recipe.names_in(slot))
        return 4 * slots / self._shards + self._group * (len(recipe.weight_groups) - 1)

    def _frozen_item(self) -> int:
        return _ITEM_BYTES.get(self.config.model.frozen_dtype) or _ITEM_BYTES[self.sizes.stored_in]

    def _frozen(self) -> float:
        return sum(map(self._frozen_bytes, self.sizes.parameters)) / self._shards if self._has_adapter else 0

    def _frozen_bytes(self, parameter: Parameter) -> int:
        if format := self._packed.get(parameter.name):
            return math.prod(format.packed_shape(parameter.shape))
        return self._frozen_item() * count([parameter])

    def _activations(self) -> float:
        """Return what the blocks keep for the backward pass, and what one of them needs during it."""
        blocks = self.sizes.blocks
        if self._has_adapter and not self._chunk:  # In chunks, every block's state takes a gradient.
            blocks = blocks[-max(1, self.sizes.blocks_with_gradients(self.config.model)) :]
        kept = [self._tokens * self._kept_per_token(block) + self._casts(block) for block in blocks]
        stream = 4 * self._tokens * self.sizes.width
        during = max(kept) / 2 + self._scores_at_once() + 3 * stream
        if self.config.training.activation_checkpointing:
            return len(blocks) * stream + max(kept) + self.footprint.recomputed * sum(kept) + during
        return sum(kept) + during

    def _between_chunks(self) -> float:
        """Return what long rows keep outside a chunk: the states, two gradients by one, and the batch."""
        if not self._chunk:
            return 0
        state = 4 * sum(layer.state for block in self.sizes.blocks for layer in block.activations())
        return micro_batch_rows(self.config) * ((self.chunks + 2) * state + _ROW_BYTES * self.length)

    def _kept_per_token(self, block: Block) -> float:
        footprint, size = self.footprint, 0.0
        for layer in block.activations():
            numbers = layer.needed + footprint.inputs * layer.inputs + footprint.passing * layer.passing
            numbers += 0 if footprint.is_fused else layer.unfused
            size += self._item * numbers + 4 * layer.in_fp32
            if footprint.differentiates_recurrence:
                size += 4 * layer.recurrence
            if self.length <= footprint.dense_tokens:
                size += self._item * layer.score_heads * self.length
        return size

    def _casts(self, block: Block) -> int:
        """Return the bytes of a block's weights in half precision, which the backward pass reads."""
        if self._item == 4 or self._has_adapter or self._shards > 1:
            return 0
        return self._item * count(parameters_of(*block.layers()))

    def _scores_at_once(self) -> float:
        heads = max(layer.score_heads for block in self.sizes.blocks for layer in block.activations())
        return 4 * heads * self._tokens * min(self.length, self.footprint.score_rows)

    def _loss(self) -> float:
        """Return the bytes of a chunk's logits, and of the copies of the head and of its gradient."""
        footprint, sizes = self.footprint, self.sizes
        chunk = chunk_size(sizes.vocab_size, self._precision, on_cpu=self.device.kind == "cpu")
        copies = footprint.logit_copies + _MORE_LOGITS.get(self.config.objective.type, 3)
        size = copies * 4 * min(chunk, self._tokens) * sizes.vocab_size
        head = sizes.vocab_size * sizes.width
        if not self._has_adapter or sizes.trains_head(self.config.model):
            return size + head * (4 * footprint.head_copies + (0 if self._item == 4 else self._item))
        is_cast = self._frozen_item() != self._item or bool(self._packed)
        is_widened = is_cast and head <= footprint.widest_head
        return size + (self._item * head if is_widened else 0)

    def _gathered(self) -> float:
        """Return what a sharded run holds whole: two blocks, the embeddings and the head, with gradients."""
        if self._shards == 1:
            return 0
        blocks = [count(parameters_of(*block.layers())) for block in self.sizes.blocks]
        outside = max(0, count(self.sizes.parameters) - sum(blocks))
        if self._has_adapter:
            by_block = Counter[object]()
            for parameter in self.sizes.parameters:
                by_block[block_of(parameter.name)] += self._frozen_bytes(parameter)
            return by_block.pop(None, 0) + 2 * max(by_block.values(), default=0)
        return (2 * self._item + 4) * max(blocks) + 8 * outside

    def _framework(self) -> float:
        tensors = len(self.sizes.parameters) + (len(self._trained) // 2 if self._has_adapter else 0)
        size = self.footprint.overhead + self.footprint.overhead_per_tensor * tensors
        return size / self.local_devices if self.device.shares_host_memory else size

    def _tokenizer(self) -> float:
        if self.config.data.tokenizer in TOKENIZER_SIZES or not self.device.shares_host_memory:
            return 0
        size = _TOKENIZER_BYTES + _BYTES_PER_ID * self.sizes.vocab_size
        if not self.footprint.imports_torch and find_spec("torch"):
            size += _TORCH_BYTES
        return size / self.local_devices

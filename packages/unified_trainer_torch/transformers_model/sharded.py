"""`parallel.strategy: fsdp` for a model of Transformers.

FSDP2 needs all ranks to run the same blocks in the same order, whatever their documents are. So all make
equally many passes, and only the blocks that plain text runs through are gathered one by one. The rest, such
as an image tower, is gathered with the embeddings. What a rank does not use gets zero gradients from it.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from unified_trainer.engine.objective import is_for_objective
from unified_trainer.engine.protocol import BUFFERS, NO_TARGET, Batch, Step, StepResult
from unified_trainer.engine.recipe import Recipe
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.models import TransformersConfig
from unified_trainer.models.parameter import Parameter
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.seeds import derive_seed
from unified_trainer_torch.device import DTYPES
from unified_trainer_torch.driver import Driver
from unified_trainer_torch.frozen import FrozenEmbedding, FrozenLinear, is_linear
from unified_trainer_torch.sharded import Sharding
from unified_trainer_torch.transformers_model.engine import TransformersEngine
from unified_trainer_torch.transformers_model.loading import load, replace_data

_LARGE = 1 << 22
"""A matrix with so many elements is no router or table of decays, which may need fp32."""


class ShardedTransformersEngine(Sharding, TransformersEngine):
    """An engine whose micro-batches are lists of passes, on whose number the ranks have agreed."""

    _body: tuple[nn.Module, Any] | None = None
    """The module that runs the blocks, with an output of it."""

    def __init__(
        self,
        config: TransformersConfig,
        saved: SavedModel,
        recipe_for: Callable[[Iterable[Parameter]], Recipe],
    ) -> None:
        super().__init__(config, saved, recipe_for)
        self._root.set_reduce_scatter_unused_params(True)
        in_blocks = {weight for block in self._text_blocks for weight in block.parameters()}
        if config.lora and any(p.requires_grad and p not in in_blocks for p in self.model.parameters()):
            # Or the backward pass would go further on a rank whose images have passed through an adapter.
            self.model.enable_input_require_grads()

    def _load(self, config: TransformersConfig, saved: SavedModel, recipe: Recipe, dtype: torch.dtype) -> Any:
        """Load the model as it is stored, so that the library maps its files into memory, with no copy."""
        model = load(saved, config, DTYPES[saved.stored_in], placeholders=True)
        for name, rate in vars(model.config.get_text_config()).items():
            if name.endswith("layerdrop") and rate:
                raise self._cannot_shard(
                    f"its config.json has `{name}`, so each rank would skip other blocks"
                )
        self._has_weights, self._is_frozen = bool(saved.folder_to_load()), bool(config.lora)
        return model

    def _place(self, model: Any, to_pack: Collection[str]) -> None:
        """Find the blocks that text runs through, and set the model's tensors aside until it is sharded."""
        with _recording(self._blocks) as called, torch.no_grad():
            model(input_ids=torch.tensor([[1, 2, 3, 4]]), use_cache=False)
        self._text_blocks = _outermost(_with_own_weights(model, list(called)))
        if not self._text_blocks:
            raise self._cannot_shard("it has no blocks with weights of their own")
        weights = model.named_parameters(remove_duplicate=False) if self._has_weights else ()
        tensors = (*weights, *model.named_buffers(remove_duplicate=False))
        self._loaded = {name: tensor.data for name, tensor in tensors if name not in to_pack}
        for weight in model.parameters():
            dtype = torch.float32 if weight.is_floating_point() else weight.dtype
            device = "meta" if weight.ndim > 1 else "cpu"  # On leaving `meta`, a vector would come untied.
            replace_data(weight, torch.empty(weight.shape, dtype=dtype, device=device))
        if not self._is_frozen:
            model.float()

    def _block_matrices(self) -> dict[nn.Module, Sequence[nn.Parameter]]:
        in_fp32 = self.model._keep_in_fp32_modules_strict or ()
        names = {weight: name for name, weight in self.model.named_parameters()}
        return {
            block: [x for x in _matrices(block) if not any(part in names[x] for part in in_fp32)]
            for block in self._text_blocks
        }

    def _materialize(self) -> dict[str, Tensor]:
        """Shard the model, and read this process's rows of the tensors that were set aside."""
        tensors = super()._materialize()
        for name, tensor in (*self.model.named_parameters(), *self.model.named_buffers()):
            if (loaded := self._loaded.get(name)) is not None:
                rows = self.rows(BUFFERS, name) if name in tensors else None
                local = self._local_shard(tensor).detach()
                local.copy_(loaded if rows is None else loaded[rows.start : rows.stop])
        self._loaded.clear()
        return tensors

    def step_with(self, step: Step, driver: Driver) -> StepResult:
        """Make a micro-batch of each pass. Gradients that waited for a later pass would stay unsharded."""
        if is_for_objective(step.batch.micro_batches[0]):  # The replies of a pair must meet in one loss.
            return super().step_with(step, driver)
        passes, seeds = [], []
        for batch, seed in zip(step.batch.micro_batches, step.dropout_seeds, strict=True):
            for index, rows in enumerate(super()._unpacked_passes(batch)):
                passes.append(rows)
                seeds.append(derive_seed(seed, index))
        batches = [[rows] for rows in _as_many_as_any_rank(passes)]
        seeds += [0] * (len(batches) - len(seeds))
        step = step._replace(batch=replace(step.batch, micro_batches=batches), dropout_seeds=seeds)
        return super().step_with(step, driver)

    def _unpacked_passes(self, batch: Batch) -> list[Batch]:
        return batch if isinstance(batch, list) else _as_many_as_any_rank(super()._unpacked_passes(batch))

    def _probe(self, dtype: torch.dtype) -> None:
        """Probe the model in the place of the loss, where its weights are gathered, and in their dtype."""
        probe = super()._probe
        first = self._text_blocks[0]
        around = [x for x in self.model.modules() if x not in (self.model, first) and first in x.modules()]

        def record_and_probe() -> None:
            with _recording(around) as outputs:
                token = torch.zeros((1, 1), dtype=torch.long, device=self.device)
                self.model(input_ids=token, use_cache=False)
            self._body = outputs.popitem() if outputs else None  # The outermost returns last.
            probe(DTYPES[self._recipe.precision])

        with self._in_precision():
            self._with_whole_weights(record_and_probe)
        torch.clear_autocast_cache()  # Its copies were made without gradients.
        if not (self._head_is_last or self._body):
            raise self._cannot_shard("it changes its head's output, and cannot do so without its blocks")

    def _logits_from_states(self, states: Tensor) -> Tensor:
        """Leave the blocks out, since each rank has another number of chunks of logits."""
        if self._body is None:
            return super()._logits_from_states(states)
        body, output = self._body
        attributes = dict(vars(body))
        body.forward = lambda *_, **__: output
        try:
            return super()._logits_from_states(states)
        finally:
            del body.forward
            vars(body).update(attributes)

    def _cannot_shard(self, reason: str) -> InputError:
        return InputError(
            f"`parallel.strategy` is fsdp, but {self._path} cannot be sharded: {reason}. Set it to data."
        )


def _as_many_as_any_rank(passes: list[Batch]) -> list[Batch]:
    """Add passes of one token without a target. The ranks agree on the host, so no device is waited for."""
    distributed.all_reduce(count := torch.tensor([len(passes)]), distributed.ReduceOp.MAX)
    empty = {"input_ids": np.zeros((1, 1), np.int32), "labels": np.full((1, 1), NO_TARGET, np.int32)}
    return passes + [empty] * (int(count) - len(passes))


@contextmanager
def _recording(modules: Iterable[nn.Module]) -> Iterator[dict[nn.Module, Any]]:
    """Yield a dict that gets the output of each of these modules that is called."""
    outputs: dict[nn.Module, Any] = {}
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(lambda x, _, y: outputs.update({x: y})))
        yield outputs


def _with_own_weights(model: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    """Return the blocks that have matrices, and share no weight with the rest of the model."""
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    inner = {block: Counter(x for _, x in block.named_parameters(remove_duplicate=False)) for block in blocks}
    return [
        block for block in blocks if _matrices(block) and all(uses[x] == n for x, n in inner[block].items())
    ]


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    inner = {part for module in modules for part in module.modules() if part is not module}
    return [module for module in modules if module not in inner]


def _matrices(block: nn.Module) -> list[nn.Parameter]:
    """Return the matrices of a block's linear layers, and those of its experts."""
    matrices = []
    for layer in block.modules():
        multiplies = is_linear(layer) or isinstance(layer, nn.Linear | FrozenLinear)
        for weight in () if isinstance(layer, nn.Embedding | FrozenEmbedding) else layer.parameters(False):
            is_stack = weight.ndim == 3 and min(weight.shape) > 1
            if is_stack or (weight.ndim == 2 and (multiplies or weight.numel() >= _LARGE)):
                matrices.append(weight)
    return matrices

"""The engine for the built-in language models."""

from collections.abc import Mapping
from functools import partial
from typing import Any, cast

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from unified_trainer.engine.protocol import Array, Batch, LanguageEngine, LossOutput
from unified_trainer.engine.recipe import Recipe
from unified_trainer.engine.targets import chunk_size, deduplicate_prefix, trimmed, with_targets
from unified_trainer.models import ModelConfig
from unified_trainer_torch.device import best_device, to_device, to_host
from unified_trainer_torch.engine import TorchEngine
from unified_trainer_torch.frozen import project
from unified_trainer_torch.language_model import LanguageModel
from unified_trainer_torch.layers import build_model
from unified_trainer_torch.loss import chunked_loss
from unified_trainer_torch.tensors import model_tensors


def next_token_loss(size: int, model: Any, batch: Mapping[str, Tensor]) -> LossOutput:
    norm, head = model.ends()
    x = norm(model.last_state(batch).flatten(0, 1).index_select(0, batch["places"]))
    return chunked_loss(x, batch["targets"], partial(project, layer=head), list(head.parameters()), size)


class TorchLanguageEngine(TorchEngine, LanguageEngine):
    model: LanguageModel
    _is_built_in = True

    def __init__(self, config: ModelConfig, recipe: Recipe) -> None:
        device = best_device()
        size = chunk_size(config.vocab_size, recipe.precision, on_cpu=device.type == "cpu")
        super().__init__(build_model(config), partial(next_token_loss, size), recipe)
        self._config = config
        if recipe.activation_checkpointing:
            self.model.run_block = partial(checkpoint, **self._checkpointing())

    def _place(self) -> dict[str, Tensor]:
        return model_tensors(self.model.to_empty(device=self.device))

    def _compile(self) -> None:
        """Blocks that are alike share one compiled program, which is much quicker to build."""
        self.model.is_compiled = True
        for block in cast(nn.ModuleList, self.model.blocks):
            block.compile(dynamic=False)

    def _on_device(self, batch: Batch) -> Any:
        if not self.model.is_compiled:
            batch = trimmed(deduplicate_prefix(batch, self._config), 8)
        return super()._on_device(with_targets(batch))

    def outputs(self, batch: Batch) -> dict[str, Array]:
        with self._inferring():
            states = list(self.model.states(super()._on_device(batch)))
            outputs = map(to_host, [*states, self.model.logits_of(states[-1])])
            return dict(zip(self._config.stage_names(), outputs, strict=True))

    def logits(self, input_ids: Array, cache: list[Any] | None = None) -> tuple[Array, list[Any]]:
        cache = cache or self.model.new_cache()
        with self._inferring():
            return to_host(self.model({"input_ids": to_device(input_ids, self.device)}, cache)), cache

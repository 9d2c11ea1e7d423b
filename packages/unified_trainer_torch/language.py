"""The engine for the built-in language models."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from unified_trainer.engine import targets
from unified_trainer.engine.protocol import Array, Batch, LanguageEngine, LossOutput
from unified_trainer.engine.recipe import Recipe
from unified_trainer.models import ModelConfig
from unified_trainer.models.forward import ModelCache
from unified_trainer_torch.device import best_device, to_device, to_host
from unified_trainer_torch.engine import TorchEngine
from unified_trainer_torch.frozen import project
from unified_trainer_torch.layers.model import LanguageModel, build_model
from unified_trainer_torch.loss import chunked_loss
from unified_trainer_torch.tensors import model_tensors


def next_token_loss(chunk_tokens: int, model: Any, batch: Mapping[str, Tensor]) -> LossOutput:
    norm, head = model.norm_and_head()
    hidden, _, aux_loss = model.last_output(batch)
    hidden = norm(hidden.flatten(0, 1).index_select(0, batch["target_indices"]))
    loss = chunked_loss(
        hidden, batch["targets"], partial(project, layer=head), list(head.parameters()), chunk_tokens
    )
    return targets.with_aux_loss(loss, aux_loss, Tensor.detach)


class TorchLanguageEngine(TorchEngine, LanguageEngine):
    model: LanguageModel
    _is_built_in = True
    _has_static_shapes = False

    def __init__(self, config: ModelConfig, recipe: Recipe) -> None:
        on_cpu = best_device().type == "cpu"
        chunk_tokens = targets.chunk_size(config.vocab_size, recipe.precision, on_cpu=on_cpu)
        super().__init__(build_model(config), partial(next_token_loss, chunk_tokens), recipe)
        if recipe.activation_checkpointing:
            self.model.checkpoint = partial(checkpoint, **self._checkpointing())

    def _materialize(self) -> dict[str, Tensor]:
        return model_tensors(self.model.to_empty(device=self.device))

    def _compile(self) -> None:
        """Compile each block. Those that are alike share one program, which is much quicker to build."""
        self._has_static_shapes = True
        for block in self.model.block_list():
            block.compile(dynamic=False)

    def _on_device(self, batch: Batch) -> Any:
        if not self._has_static_shapes:
            batch = targets.trimmed(targets.deduplicate_prefix(batch, self.model.spec), 8)
        return super()._on_device(targets.with_targets(batch))

    def outputs(self, batch: Batch) -> dict[str, Array]:
        with self._inference():
            states = [output.hidden for output in self.model.hidden_states(super()._on_device(batch))]
            outputs = map(to_host, [*states, self.model.to_logits(states[-1])])
            return dict(zip(self.model.spec.output_names(), outputs, strict=True))

    def logits(self, input_ids: Array, cache: ModelCache | None = None) -> tuple[Array, ModelCache]:
        cache = cache or self.model.new_cache()
        with self._inference():
            return to_host(self.model({"input_ids": to_device(input_ids, self.device)}, cache)), cache

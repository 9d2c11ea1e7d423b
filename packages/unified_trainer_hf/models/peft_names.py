"""Maps the names and layouts of our adapter's tensors to those in PEFT's files.

PEFT adapts a parameter, such as a router's or stacked experts' matrix, by wrapping the module that has it.
A second wrapper goes around the first, and then calls that its `base_layer`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from unified_trainer.engine.layout import Shape
from unified_trainer.engine.protocol import Array
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.model_io.transformers_model import transformers_plugin
from unified_trainer.models.adapter import DOWN
from unified_trainer.models.family import DecoderConfig
from unified_trainer.models.outline import Outline
from unified_trainer_hf.models.tensor_names import HEAD, TensorNames

PREFIX, WRAPPED, TOKENS = "base_model.model.", ".base_layer", ".token_adapter"
ROWS_IN_PEFT = f"{TOKENS}.trainable_tokens_delta"
TEXT_BODY = "model.language_model."
"""The start of the text model's names in a model of images and text."""


@dataclass(frozen=True)
class PeftNames:
    """The names that a base's layers and tensors have in the model that Transformers builds."""

    outline: Outline
    built_in: TensorNames | None
    """The naming of a built-in model. A model that Transformers builds has these names already."""

    @classmethod
    def of(cls, base: SavedModel, *, has_images: bool = False) -> "PeftNames":
        model = base.config
        if not isinstance(model, DecoderConfig):
            assert model.type == "transformers"
            return cls(transformers_plugin().read_outline(base, model.trust_code), None)
        body = TEXT_BODY if has_images else f"{model.architecture().body_name}."
        return cls(model.outline(), TensorNames(model, body, HEAD, experts_apart=False))

    def module(self, layer: str) -> str:
        if self.built_in is None or layer == self.outline.head:
            return layer
        return self.built_in.body + layer.partition(".")[2]

    def tensor(self, name: str) -> tuple[str, bool]:
        """Return the name of one of the model's own tensors, and whether it is transposed there."""
        if self.built_in is None or name == HEAD:
            return name, False
        stored = self.built_in.stored[name]
        return stored.names[0], stored.is_transposed

    def target(self, layer: str) -> str:
        """Return the name by which PEFT's settings mean a layer: its module's, or its parameter's."""
        is_bare = layer in self.outline.bare
        return self.tensor(self.outline.matrix_of(layer))[0] if is_bare else self.module(layer)

    def owner(self, layer: str) -> str:
        """Return the module that PEFT wraps to adapt a layer."""
        return self.target(layer).rpartition(".")[0] if layer in self.outline.bare else self.module(layer)

    def by_owner(self, layers: Iterable[str]) -> dict[str, list[str]]:
        """Return the layers of each wrapped module, from the outermost wrapper inwards."""
        chosen, owners = set(layers), dict[str, list[str]]()
        for layer in (layer for layer in self.outline.layers if layer in chosen):
            owners.setdefault(self.owner(layer), []).insert(0, layer)
        return owners

    @cached_property
    def ours(self) -> dict[str, str]:
        """Our name for each of the model's own tensors, and for a tied head's."""
        names = (*self.outline.parameters, f"{self.outline.head}.weight")
        return {self.tensor(name)[0]: name for name in names}


def flat_factor(suffix: str, stacked: Array) -> Array:
    """Return the factors of all experts as one matrix. A's rows go by expert, and B's columns by rank."""
    if suffix == DOWN:
        return stacked.reshape(-1, stacked.shape[2])
    return stacked.transpose(1, 2, 0).reshape(stacked.shape[1], -1)


def stacked_shape(suffix: str, flat: Shape, experts: int) -> Shape:
    """Return the shape for `stacked_factor`, or the same if the experts do not divide it."""
    if len(flat) != 2 or flat[0 if suffix == DOWN else 1] % experts:
        return flat
    return (
        (experts, flat[0] // experts, flat[1]) if suffix == DOWN else (experts, flat[0], flat[1] // experts)
    )


def stacked_factor(suffix: str, flat: Array, experts: int) -> Array:
    if suffix == DOWN:
        return flat.reshape(experts, -1, flat.shape[1])
    return flat.reshape(len(flat), -1, experts).transpose(2, 0, 1)

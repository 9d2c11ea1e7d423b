"""The settings of a model that is the user's own code."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from unified_trainer.models.lora import NotAdaptable
from unified_trainer.schema.section import FREE, Section, refuse
from unified_trainer.schema.types import Reference, UserPath

AUTOCAST_BACKENDS = ("torch", "lightning")
"""The backends that apply `training.precision` to a user's model. On others, it chooses its own types."""


class CodeConfig(Section):
    model: Reference
    """Returns the model. It gets `model.args`, and `seed`, or on JAX `rngs`, if it names them."""
    loss: Reference
    """Gets the model and a batch, and returns a mean or `(mean, metrics)`."""
    data: Reference | None = None
    """Takes the place of `model.custom.data` on this backend."""
    names: dict[str, JsonValue] = Field(default_factory=dict)
    """Stored names and layouts for tensors and layers that differ from the torch port's."""


class PortsConfig(Section):
    data: Reference | None = None
    """Gets `data.args`, and returns rows or batches, or a mapping of them with `train` and `validation`. Null
    reads the text file `data.train`."""
    jax: CodeConfig | None = None
    torch: CodeConfig | None = None
    lightning: CodeConfig | None = None
    mlx: CodeConfig | None = None

    @property
    def backends(self) -> list[str]:
        return [name for name, code in self if isinstance(code, CodeConfig)]

    def find(self, *names: str | None) -> str | None:
        """Return the first of these backends that has code."""
        return next((name for name in names if name in self.backends), None)

    def data_of(self, backend: str) -> str | None:
        return getattr(self, backend).data or self.data

    @property
    def brings_data(self) -> bool:
        return any(map(self.data_of, self.backends))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.backends:
            raise refuse("torch", "is missing. Name a `model` and a `loss` there, or under `jax` or `mlx`.")
        for name in self.backends:
            if self.brings_data and not self.data_of(name):
                raise refuse(f"{name}.data", "is missing, but another backend has one. Name it here too.")
        return self


class CustomConfig(NotAdaptable):
    type: Literal["custom"] = "custom"
    """A model, a loss and data of [your own](own-model.md)."""
    custom: Annotated[PortsConfig, FREE]
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """Arguments for the function that builds the model."""
    pretrained: UserPath | None = None
    """Start with the weights of a run or a checkpoint. No code is taken from it."""

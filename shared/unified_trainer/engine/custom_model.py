"""A user's model and loss for one backend."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Self

from unified_trainer.config.schema import RunConfig
from unified_trainer.distributed.assignment import SINGLE_DEVICE, DeviceAssignment
from unified_trainer.engine.layout import TensorLayout
from unified_trainer.engine.recipe import Recipe
from unified_trainer.engine.user_loss import Loss
from unified_trainer.models.custom import CodeConfig, CustomConfig
from unified_trainer.models.parameter import Parameter
from unified_trainer.utils.errors import InputError, quoted
from unified_trainer.utils.seeds import derive_seed
from unified_trainer.utils.user_code import call_with_args, import_function

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CustomModel:
    """The code of `model.type: custom` for one backend, from which that backend builds an engine."""

    config: RunConfig
    model: CustomConfig
    name: str
    """The backend under which `model.custom` has this code."""
    loss: Loss
    dropout: bool = True
    vocab_size: int | None = None
    """The size of the tokenizer, if the data is text."""
    assignment: DeviceAssignment = SINGLE_DEVICE
    keeps_single_biases: bool = False
    """True to train a recurrent layer's biases as the framework has them, even beside a torch port."""

    @classmethod
    def load(cls, config: RunConfig, backend: str, fallback: str | None, extras: tuple[str, ...]) -> Self:
        """Import a backend's loss. `fallback` and `extras` are its `code_fallback` and `loss_extras`."""
        assert config.model.type == "custom"
        ports = config.model.custom
        if (name := ports.find(backend, fallback)) is None:
            raise InputError(
                f"The backend is {backend}, but `model.custom` has code only for {quoted(ports.backends)}. "
                f"Add `model.custom.{fallback or backend}`, or choose one of these."
            )
        function = import_function(getattr(ports, name).loss, f"model.custom.{name}.loss")
        return cls(config, config.model, name, Loss(function, takes_model=True, extras=extras))

    @property
    def code(self) -> CodeConfig:
        return getattr(self.model.custom, self.name)

    @property
    def seed(self) -> int:
        """The seed of the initial weights. It has 31 bits, which every framework takes."""
        return derive_seed(self.config.seed, "init") >> 33

    def build_model(self, kind: type = object, **offered: Any) -> Any:
        """Call the user's model function, and check that it returns an instance of `kind`."""
        field = f"model.custom.{self.name}.model"
        offered["seed"] = self.seed
        if self.vocab_size:
            offered["vocab_size"] = self.vocab_size
        model = call_with_args(self.code.model, field, self.model.args, "model.args", offered)
        if model is None or not isinstance(model, kind):
            raise InputError(f"`{field}` returned a {type(model).__name__}. Return a model of {self.name}.")
        return model

    def layout(self, automatic: TensorLayout) -> TensorLayout:
        return automatic.renamed(self.code.names, f"model.custom.{self.name}.names")

    def doubled_rows(self, layout: TensorLayout, trained: Collection[str]) -> dict[str, int]:
        """Return the leading rows of recurrent biases that are to train as torch's two do.

        That holds where the config has a torch port, so that the run is the same on every backend.
        """
        if self.keeps_single_biases or not self.model.custom.find("torch", "lightning"):
            return {}
        if rows := layout.subset(trained).doubled_rows():
            log.info(
                "A recurrent gate has one bias on %s and two in the torch port, so it trains as their sum "
                "does: it takes twice the update, and counts twice in the gradient's norm.",
                self.name,
            )
        return rows

    def recipe(self, layout: TensorLayout, trained: Collection[str]) -> Recipe:
        if not trained:
            raise InputError(f"The model of `model.custom.{self.name}` has no parameter to train.")
        if other := [name for name in trained if layout.native[name].dtype != "float32"]:
            raise InputError(
                f"{quoted(other)} must be float32 to train in a config's run. Build the model so."
            )
        layout = layout.subset(trained)
        parameters = [Parameter(name, spec.shape) for name, spec in layout.stored.items()]
        recipe = Recipe.create(parameters, self.config.optimizer, self.config.training).with_native_names(
            layout
        )
        return replace(recipe, dropout=self.dropout, assignment=self.assignment)

    def refuse_mixed_precision(self) -> None:
        if (precision := self.config.training.resolved_precision) != "fp32":
            raise InputError(
                f"`training.precision` is {precision}, but on {self.name} a model of your own chooses the "
                "type that it computes in. Pass that in `model.args`, and set this field to auto or fp32."
            )

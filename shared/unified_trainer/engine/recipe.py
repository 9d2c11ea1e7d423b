"""All that an engine is told about how to train."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from unified_trainer.config.schema import OptimizerConfig, Precision, RunConfig, TrainingConfig
from unified_trainer.distributed.assignment import SINGLE_DEVICE, DeviceAssignment
from unified_trainer.engine.layout import TensorLayout
from unified_trainer.engine.muon import DEFAULT_MOMENTUM, Muon, is_inner_matrix
from unified_trainer.engine.protocol import BUFFERS, EMA, WEIGHTS
from unified_trainer.engine.update_rule import UpdateRule
from unified_trainer.models import ModelConfig
from unified_trainer.models.parameter import Parameter
from unified_trainer.utils.errors import InputError, quoted
from unified_trainer.utils.names import has_dotted_suffix

FIRST_MOMENT, SECOND_MOMENT, MOMENTUM = (
    "optimizer.exp_avg",
    "optimizer.exp_avg_sq",
    "optimizer.momentum_buffer",
)
"""The optimizers' slots, under torch's names."""

INFERENCE = OptimizerConfig(name="sgd"), TrainingConfig()
"""fp32, with an optimizer that has no state to allocate."""


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters that the optimizer treats alike."""

    names: tuple[str, ...]
    weight_decay: float
    rate_factor: float
    optimizer: str
    """Its name. A run with Muon has groups of AdamW too."""


@dataclass(frozen=True)
class Recipe:
    optimizer: OptimizerConfig
    """For its name and coefficients. The rate comes with each step, and the rest with each group."""
    groups: tuple[ParameterGroup, ...]
    rule: UpdateRule
    precision: Precision
    jit_compile: bool | Literal["auto"]
    ema_decay: float | None
    activation_checkpointing: bool = False
    dropout: bool = True
    """False trains a user's model in evaluation mode, but for its batch norms."""
    assignment: DeviceAssignment = SINGLE_DEVICE

    @classmethod
    def create(
        cls,
        parameters: Iterable[Parameter],
        optimizer: OptimizerConfig,
        training: TrainingConfig,
        assignment: DeviceAssignment = SINGLE_DEVICE,
    ) -> "Recipe":
        groups = defaultdict(list)
        for parameter, name in _assigned(list(parameters), optimizer):
            decay = optimizer.weight_decay * parameter.decays
            groups[decay, parameter.rate_factor, name].append(parameter.name)
        dynamic = training.dynamic_loss_scale
        return cls(
            optimizer=optimizer,
            groups=tuple(ParameterGroup(tuple(names), *treatment) for treatment, names in groups.items()),
            rule=UpdateRule(
                max_grad_norm=optimizer.max_grad_norm,
                skip_non_finite=training.skip_non_finite,
                initial_scale=training.initial_loss_scale if dynamic else float(training.loss_scale or 1),
                growth_interval=training.loss_scale_growth_interval if dynamic else None,
            ),
            precision=training.precision,
            jit_compile=training.jit_compile,
            ema_decay=training.ema_decay,
            activation_checkpointing=training.activation_checkpointing,
            assignment=assignment,
        )

    @classmethod
    def for_run(cls, config: RunConfig) -> "Recipe":
        """Only a built-in model has its groups. The parameters of another are known once it is built."""
        parameters = config.model.trained() if isinstance(config.model, ModelConfig) else ()
        return cls.create(parameters, config.optimizer, config.training)

    @classmethod
    def for_inference(cls, model: ModelConfig) -> "Recipe":
        return cls.create(model.trained(), *INFERENCE)

    def in_own_names(self, layout: TensorLayout) -> "Recipe":
        """For a model whose framework names its parameters otherwise than they are stored."""
        groups = (
            replace(group, names=tuple(own for name in group.names for own in layout.native_names(name)))
            for group in self.groups
        )
        return replace(self, groups=tuple(groups))

    @property
    def names(self) -> list[str]:
        return [name for group in self.groups for name in group.names]

    @property
    def slots(self) -> tuple[str, ...]:
        """The groups of tensors that the optimizer keeps. They start as zeros."""
        name = self.optimizer.name
        return self.slots_of(name) + (self.slots_of("adamw") if name == "muon" else ())

    def slots_of(self, optimizer: str) -> tuple[str, ...]:
        if optimizer == "adamw":
            return (FIRST_MOMENT, SECOND_MOMENT)
        return (MOMENTUM,) if self.optimizer.momentum or optimizer == "muon" else ()

    def names_in(self, slot: str) -> list[str]:
        return [name for one in self.groups if slot in self.slots_of(one.optimizer) for name in one.names]

    def muon(self, xp: Any) -> Muon:
        momentum = self.optimizer.momentum
        return Muon(xp, DEFAULT_MOMENTUM if momentum is None else momentum, self.precision == "bf16")

    def layouts(self, model: TensorLayout) -> dict[str, TensorLayout]:
        """Of each group, from that of all the model's tensors."""
        trained = dict.fromkeys(self.names)
        weights = model.subset(name for name in model.native if name in trained)
        buffers = model.subset(name for name in model.native if name not in trained)
        slots = {slot: weights.subset(self.names_in(slot)) for slot in self.slots}
        return {**dict.fromkeys(self.weight_groups, weights), **slots, BUFFERS: buffers}

    @property
    def weight_groups(self) -> tuple[str, ...]:
        return (WEIGHTS, EMA) if self.ema_decay else (WEIGHTS,)


def _assigned(parameters: list[Parameter], settings: OptimizerConfig) -> Iterator[tuple[Parameter, str]]:
    """Each with the name of its optimizer."""
    layers = [one.name.rpartition(".")[0] for one in parameters]
    for end in settings.adamw_layers if parameters else ():
        if not any(has_dotted_suffix(layer, [end]) for layer in layers):
            raise InputError(
                f"`optimizer.adamw_layers` has `{end}`, but the name of no layer that trains ends so. They "
                f"are {quoted(dict.fromkeys(layers))}."
            )
    for one, layer in zip(parameters, layers, strict=True):
        suits = one.decays and is_inner_matrix(one.name, one.shape)
        is_left_out = settings.name == "muon" and (
            not suits or has_dotted_suffix(layer, settings.adamw_layers)
        )
        yield one, "adamw" if is_left_out else settings.name

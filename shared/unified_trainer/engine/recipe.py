"""All that an engine is told about how to train."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Literal

from unified_trainer.config.schema import OptimizerConfig, Precision, RunConfig, TrainingConfig
from unified_trainer.distributed.assignment import SINGLE_DEVICE, DeviceAssignment
from unified_trainer.engine.layout import TensorLayout
from unified_trainer.engine.muon import DEFAULT_MOMENTUM, Muon, is_inner_matrix
from unified_trainer.engine.protocol import BUFFERS, EMA, WEIGHTS
from unified_trainer.engine.update_rule import UpdateRule
from unified_trainer.models import ModelConfig
from unified_trainer.models.packed import PackedFormat
from unified_trainer.models.parameter import Parameter, has_dotted_suffix
from unified_trainer.utils.errors import InputError, quoted

FIRST_MOMENT, SECOND_MOMENT = "optimizer.exp_avg", "optimizer.exp_avg_sq"
MOMENTUM = "optimizer.momentum_buffer"
"""The optimizers' slots, under torch's names."""

INFERENCE = OptimizerConfig(name="sgd"), TrainingConfig(precision="fp32")
"""Settings for inference: fp32, with an optimizer that has no state to allocate."""


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters that the optimizer treats alike."""

    names: tuple[str, ...]
    weight_decay: float
    rate_factor: float
    optimizer: str
    """The optimizer's name. A run with Muon has groups of AdamW too."""


@dataclass(frozen=True)
class Recipe:
    """The optimizer with its parameter groups, the update rule, the precision and the devices of a run."""

    optimizer: OptimizerConfig
    """The optimizer's settings. Each `Step` has its own learning rate, and each group its weight decay."""
    groups: tuple[ParameterGroup, ...]
    rule: UpdateRule
    precision: Precision
    jit_compile: bool | Literal["auto"]
    ema_decay: float | None
    activation_checkpointing: bool = False
    chunk_length: int | None = None
    """The most tokens of a row that a recurrent model computes at a time. Other models do not read it."""
    dropout: bool = True
    """False trains the model in evaluation mode, but for its batch norms."""
    assignment: DeviceAssignment = SINGLE_DEVICE
    packed: Mapping[str, PackedFormat] = field(default_factory=dict)
    """The frozen matrices of a built-in model that stay packed, by their stored names."""

    @classmethod
    def create(
        cls,
        parameters: Iterable[Parameter],
        optimizer: OptimizerConfig,
        training: TrainingConfig,
        assignment: DeviceAssignment = SINGLE_DEVICE,
    ) -> "Recipe":
        groups = defaultdict(list)
        for parameter, name in _assign_optimizers(list(parameters), optimizer):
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
            precision=training.resolved_precision,
            jit_compile=training.jit_compile,
            ema_decay=training.ema_decay,
            activation_checkpointing=training.activation_checkpointing,
            chunk_length=training.resolved_chunk_length,
            assignment=assignment,
        )

    @classmethod
    def for_run(cls, config: RunConfig) -> "Recipe":
        """Return a run's recipe. Only a built-in model gets its groups, since another must be built first."""
        parameters = config.model.trained() if isinstance(config.model, ModelConfig) else ()
        return cls.create(parameters, config.optimizer, config.training)

    def with_native_names(self, layout: TensorLayout) -> "Recipe":
        """Return the recipe with the framework's names for the parameters, in place of the stored ones."""
        groups = (
            replace(group, names=tuple(chain.from_iterable(map(layout.native_names, group.names))))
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
        groups = (group for group in self.groups if slot in self.slots_of(group.optimizer))
        return [name for group in groups for name in group.names]

    def muon(self, xp: Any) -> Muon:
        momentum = self.optimizer.momentum
        return Muon(xp, DEFAULT_MOMENTUM if momentum is None else momentum, self.precision == "bf16")

    def layouts(self, model: TensorLayout) -> dict[str, TensorLayout]:
        """Return the layout of each group of tensors, given that of the whole model."""
        trained = dict.fromkeys(self.names)
        weights = model.subset(name for name in model.native if name in trained)
        buffers = model.subset(name for name in model.native if name not in trained)
        slots = {slot: weights.subset(self.names_in(slot)) for slot in self.slots}
        return {**dict.fromkeys(self.weight_groups, weights), **slots, BUFFERS: buffers}

    @property
    def weight_groups(self) -> tuple[str, ...]:
        return (WEIGHTS, EMA) if self.ema_decay else (WEIGHTS,)


def _assign_optimizers(
    parameters: list[Parameter], settings: OptimizerConfig
) -> Iterator[tuple[Parameter, str]]:
    """Yield each parameter with the name of its optimizer."""
    layers = [parameter.name.rpartition(".")[0] for parameter in parameters]
    for end in settings.adamw_layers:
        if layers and not any(has_dotted_suffix(layer, [end]) for layer in layers):
            raise InputError(
                f"`optimizer.adamw_layers` has `{end}`, but the name of no layer that trains ends so. They "
                f"are {quoted(dict.fromkeys(layers))}."
            )
    for parameter, layer in zip(parameters, layers, strict=True):
        is_inner = parameter.decays and is_inner_matrix(parameter)
        suits_muon = is_inner and not has_dotted_suffix(layer, settings.adamw_layers)
        yield parameter, "adamw" if settings.name == "muon" and not suits_muon else settings.name

"""All that an engine is told about how to train."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from unified_trainer.config.schema import OptimizerConfig, Precision, RunConfig, TrainingConfig
from unified_trainer.engine.layout import Layout
from unified_trainer.engine.protocol import BUFFERS, EMA, WEIGHTS
from unified_trainer.engine.update_rule import UpdateRule
from unified_trainer.models import ModelConfig
from unified_trainer.models.parameter import Parameter

FIRST_MOMENT, SECOND_MOMENT, MOMENTUM = (
    "optimizer.exp_avg",
    "optimizer.exp_avg_sq",
    "optimizer.momentum_buffer",
)
"""The optimizers' slots, under torch's names."""


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters that the optimizer treats alike."""

    names: tuple[str, ...]
    weight_decay: float
    rate_factor: float


@dataclass(frozen=True)
class Recipe:
    optimizer: OptimizerConfig
    """For its name and coefficients. The rate comes with each step, and the rest with each group."""
    groups: tuple[ParameterGroup, ...]
    rule: UpdateRule
    precision: Precision
    jit_compile: bool | Literal["auto"]
    ema_decay: float | None
    dropout: bool = True
    """False trains a user's model in evaluation mode, but for its batch norms."""

    @classmethod
    def create(
        cls, parameters: Iterable[Parameter], optimizer: OptimizerConfig, training: TrainingConfig
    ) -> "Recipe":
        groups = defaultdict(list)
        for parameter in parameters:
            groups[optimizer.weight_decay * parameter.decays, parameter.rate_factor].append(parameter.name)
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
        )

    @classmethod
    def for_run(cls, config: RunConfig) -> "Recipe":
        """A user's model has no groups yet: its parameters are known only once it is built."""
        parameters = () if config.model.type == "custom" else config.model.parameters()
        return cls.create(parameters, config.optimizer, config.training)

    @classmethod
    def for_inference(cls, model: ModelConfig) -> "Recipe":
        """fp32, with an optimizer that has no state to allocate."""
        return cls.create(model.parameters(), OptimizerConfig(name="sgd"), TrainingConfig())

    def in_own_names(self, layout: Layout) -> "Recipe":
        """For a built-in model whose framework names its parameters otherwise than they are stored."""
        own = {form.name: name for name, form in layout.forms.items()}
        groups = (replace(group, names=tuple(own[name] for name in group.names)) for group in self.groups)
        return replace(self, groups=tuple(groups))

    @property
    def names(self) -> list[str]:
        return [name for group in self.groups for name in group.names]

    @property
    def slots(self) -> tuple[str, ...]:
        """The groups of tensors that the optimizer keeps. They start as zeros."""
        if self.optimizer.name == "adamw":
            return (FIRST_MOMENT, SECOND_MOMENT)
        return (MOMENTUM,) if self.optimizer.momentum else ()

    def layouts(self, model: Layout) -> dict[str, Layout]:
        """Of each group, from that of all the model's tensors."""
        trained = dict.fromkeys(self.names)
        weights = model.only(name for name in model.own if name in trained)
        buffers = model.only(name for name in model.own if name not in trained)
        return {**dict.fromkeys(self.weight_groups + self.slots, weights), BUFFERS: buffers}

    @property
    def weight_groups(self) -> tuple[str, ...]:
        return (WEIGHTS, EMA) if self.ema_decay else (WEIGHTS,)

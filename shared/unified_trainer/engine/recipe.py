"""All that an engine is told about how to train."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from unified_trainer.config.schema import OptimizerConfig, Precision, RunConfig, TrainingConfig
from unified_trainer.engine.protocol import EMA, WEIGHTS
from unified_trainer.engine.update_rule import UpdateRule
from unified_trainer.models import ModelConfig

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


@dataclass(frozen=True)
class Recipe:
    optimizer: OptimizerConfig
    """For its name and coefficients. The rate comes with each step, and the decay with each group."""
    groups: tuple[ParameterGroup, ...]
    rule: UpdateRule
    precision: Precision
    jit_compile: bool | Literal["auto"]
    ema_decay: float | None

    @classmethod
    def create(
        cls, shapes: Mapping[str, tuple[int, ...]], optimizer: OptimizerConfig, training: TrainingConfig
    ) -> "Recipe":
        # Biases and norm scales are told by their shape, since a name can be anything.
        matrices = tuple(name for name, shape in shapes.items() if len(shape) >= 2)
        vectors = tuple(name for name, shape in shapes.items() if len(shape) < 2)
        groups = (ParameterGroup(matrices, optimizer.weight_decay), ParameterGroup(vectors, 0.0))
        dynamic = training.dynamic_loss_scale
        return cls(
            optimizer=optimizer,
            groups=tuple(group for group in groups if group.names),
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
        return cls.create(_shapes(config.model), config.optimizer, config.training)

    @classmethod
    def for_inference(cls, model: ModelConfig) -> "Recipe":
        """fp32, with an optimizer that has no state to allocate."""
        return cls.create(_shapes(model), OptimizerConfig(name="sgd"), TrainingConfig())

    @property
    def names(self) -> list[str]:
        return [name for group in self.groups for name in group.names]

    @property
    def slots(self) -> tuple[str, ...]:
        """The groups of tensors that the optimizer keeps. They start as zeros."""
        if self.optimizer.name == "adamw":
            return (FIRST_MOMENT, SECOND_MOMENT)
        return (MOMENTUM,) if self.optimizer.momentum else ()

    @property
    def weight_groups(self) -> tuple[str, ...]:
        return (WEIGHTS, EMA) if self.ema_decay else (WEIGHTS,)


def _shapes(model: ModelConfig) -> dict[str, tuple[int, ...]]:
    return {parameter.name: parameter.shape for parameter in model.parameters()}

"""The layers of a mixture of experts, as plain data."""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from unified_trainer.models.parameter import Parameter
from unified_trainer.models.specs import (
    INIT_STD,
    MLP,
    Activation,
    Activations,
    Layer,
    Linear,
    Norm,
    parameters_of,
)


@dataclass(frozen=True)
class StackedLinear:
    """A linear layer for each of `count` experts. The matrices are stored as one, [count, out, in]."""

    name: str
    count: int
    inputs: int
    outputs: int
    bias: bool = False
    active: float = 1.0

    def parameters(self) -> list[Parameter]:
        shape = self.count, self.outputs, self.inputs
        weight = Parameter("weight", shape, std=INIT_STD, role="linear", active=self.active)
        return [weight, Parameter("bias", shape[:2], no_decay=True, active=0)] if self.bias else [weight]


class ClampedSwiGLU(NamedTuple):
    """`(up + 1) * gate * sigmoid(alpha * gate)`, where the gate is at most `limit`, and up within ±`limit`.

    The projection's outputs alternate between gate and up.
    """

    alpha: float
    limit: float


@dataclass(frozen=True)
class Experts:
    """Gated MLPs. Each token goes through the `top_k` to which a router gives the highest probabilities."""

    name: str
    width: int
    inner_width: int
    _: KW_ONLY
    count: int
    top_k: int
    normalize: bool = True
    """The chosen probabilities, which weight the experts' outputs, are scaled to add up to 1."""
    activation: Activation | ClampedSwiGLU = "silu"
    bias: bool = False
    balance_weight: float = 0.0
    """The factor on this layer's balancing loss, which `models.balancing` defines."""

    def projections(self) -> list[StackedLinear]:
        """Return the projection to the gates and, after them, the other factors; and the one back."""
        active = self.top_k / self.count
        return [
            StackedLinear("gate_up_proj", self.count, self.width, 2 * self.inner_width, self.bias, active),
            StackedLinear("down_proj", self.count, self.inner_width, self.width, self.bias, active),
        ]

    def parameters(self) -> list[Parameter]:
        return parameters_of(*self.projections())

    def activations(self) -> Activations:
        inner, copies = self.top_k * self.inner_width, self.top_k * self.width
        return Activations(
            needed=2 * inner + copies,  # The router's gradient needs each expert's output.
            in_fp32=3 * self.count,
            inputs=inner + copies,
            passing=inner + copies,
        )


@dataclass(frozen=True)
class MixtureOfExperts:
    """A feed-forward layer of a router and experts, and perhaps an MLP that all tokens go through."""

    name: str
    experts: Experts
    router_name: str = "gate"
    shared: MLP | None = None
    """Its output is multiplied by the sigmoid of `shared_expert_gate`."""

    def router(self) -> Linear:
        return Linear(
            self.router_name, self.experts.width, self.experts.count, self.experts.bias, role="router"
        )

    def shared_gate(self) -> Linear:
        return Linear("shared_expert_gate", self.experts.width, 1, role="router")

    def parameters(self) -> list[Parameter]:
        return parameters_of(self.router(), self.experts, self.shared, self.shared and self.shared_gate())

    def activations(self) -> Activations:
        routed = self.experts.activations()
        if self.shared is None:
            return routed
        return routed + self.shared.activations() + Activations(needed=self.experts.width)


@dataclass(frozen=True)
class ScaledRouter:
    """A router with a norm of its own, and a learned factor on each expert's output."""

    name: str
    width: int
    count: int
    eps: float

    def norm(self) -> Norm:
        return Norm("norm", self.width, self.eps, "rms_unscaled")

    def projection(self) -> Linear:
        return Linear("proj", self.width, self.count, role="router")

    def parameters(self) -> list[Parameter]:
        scale = Parameter("scale", (self.width,), mean=1)
        return [
            scale,
            *parameters_of(self.projection()),
            Parameter("per_expert_scale", (self.count,), mean=1),
        ]


@dataclass(frozen=True)
class SideExperts:
    """Experts beside a block's MLP: `y = mlp_norm(y) + output_norm(experts(input_norm(x)))`."""

    mlp_norm: Norm
    router: ScaledRouter
    input_norm: Norm
    experts: Experts
    output_norm: Norm

    def layers(self) -> list[Layer]:
        return [self.mlp_norm, self.router, self.input_norm, self.experts, self.output_norm]

    def activations(self) -> Activations:
        width = self.experts.width
        return self.experts.activations() + Activations(in_fp32=3 * width, inputs=width, passing=4 * width)

"""The feed-forward layer of a transformer."""

from torch import Tensor, nn
from torch.nn import functional as F

from unified_trainer.models import specs
from unified_trainer.models.forward import add_layers
from unified_trainer_torch.cpu_matmul import linears
from unified_trainer_torch.layers.base import Layer, build_linear
from unified_trainer_torch.layers.elementwise import gated


class MLP(Layer):
    gate_proj: nn.Module

    def __init__(self, spec: specs.MLP) -> None:
        super().__init__()
        self.spec = spec
        add_layers(self, build_linear, *spec.projections())

    def forward(self, x: Tensor, inputs: object, cache: None) -> tuple[Tensor, None]:
        up, down = getattr(self, self.spec.up_name), getattr(self, self.spec.down_name)
        if not self.spec.gated:
            return down(F.gelu(up(x), approximate="tanh")), None
        factors = (up(x),) if self.spec.fused else linears(x, self.gate_proj, up)
        return down(gated(self.spec.activation, *factors)), None

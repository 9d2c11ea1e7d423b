"""A mixture of experts. Tokens are sorted by expert, so none is dropped and no idle expert is computed."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unified_trainer.models import expert_specs
from unified_trainer.models.balancing import Documents, balance
from unified_trainer.models.forward import Auxiliary, BatchContext
from unified_trainer_torch.device import compute_dtype
from unified_trainer_torch.grouped import Groups, StackedLinear
from unified_trainer_torch.layers.base import Layer, build_linear, build_norm
from unified_trainer_torch.layers.elementwise import gated
from unified_trainer_torch.layers.mlp import MLP

Output = tuple[Tensor, Auxiliary | None]


class _Routed(Layer):
    """A layer whose balancing loss needs to know the batch's documents."""

    def prepare(self, context: BatchContext, cache: None) -> Documents | None:
        return Documents.of(context)


class Experts(_Routed):
    """The experts' matrices. The router is not among them, so each call is given its logits."""

    def __init__(self, spec: expert_specs.Experts) -> None:
        super().__init__()
        self.spec = spec
        self.gate_up_proj, self.down_proj = (
            StackedLinear(spec.count, layer.inputs, layer.outputs, layer.bias) for layer in spec.projections()
        )

    def forward(
        self, x: Tensor, logits: Tensor, scales: Tensor | None, documents: Documents | None
    ) -> Output:
        """Mix the outputs of each token's experts. `scales` has a further factor for each expert."""
        spec, arange = self.spec, partial(torch.arange, device=x.device)
        probabilities = logits.float().softmax(-1)
        weights, chosen = probabilities.topk(spec.top_k)
        if spec.normalize:
            weights = weights / weights.sum(-1, keepdim=True)
        if scales is not None:
            weights = weights * scales[chosen]

        experts, order = chosen.flatten().sort(stable=True)
        groups = Groups(experts, torch.searchsorted(experts, arange(spec.count), right=True, out_int32=True))
        places = order // spec.top_k, order.argsort().view(-1, spec.top_k)
        inner = self._activate(
            self.gate_up_proj(_ToExperts.apply(x.flatten(0, 1).to(compute_dtype(x)), *places), groups)
        )
        weights = weights.flatten().index_select(0, order)[:, None].to(inner.dtype)
        y = self.down_proj(inner, groups) * weights if spec.bias else self.down_proj(inner * weights, groups)
        y = _FromExperts.apply(y, *places).view(x.shape)
        return y, documents and balance(spec, probabilities, chosen, documents, arange)

    def _activate(self, gate_up: Tensor) -> Tensor:
        if isinstance(activation := self.spec.activation, str):
            return gated(activation, gate_up)
        (alpha, limit), (gate, up) = activation, torch.unflatten(gate_up, -1, (-1, 2)).unbind(-1)
        gate = gate.clamp(max=limit)
        return (up.clamp(-limit, limit) + 1) * gate * (alpha * gate).sigmoid()


def _sum_by_token(rows: Tensor, rows_of_token: Tensor) -> Tensor:
    if rows.is_cpu and not torch.compiler.is_compiling():
        return F.embedding_bag(rows_of_token, rows.detach().contiguous(), mode="sum")  # It makes no copy.
    copies = rows.index_select(0, rows_of_token.flatten())
    return copies.view(*rows_of_token.shape, -1).sum(1, dtype=rows.dtype)


class _ToExperts(torch.autograd.Function):
    """Copies each token to its rows. Autograd would add their gradients in any order on a GPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, token_of_row: Tensor, rows_of_token: Tensor) -> Tensor:
        ctx.save_for_backward(rows_of_token)
        return x.index_select(0, token_of_row)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _sum_by_token(grad, *ctx.saved_tensors), None, None


class _FromExperts(torch.autograd.Function):
    """Sums each token's rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, token_of_row: Tensor, rows_of_token: Tensor) -> Tensor:
        ctx.save_for_backward(token_of_row)
        return _sum_by_token(rows, rows_of_token)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None


class MixtureOfExperts(_Routed):
    """A feed-forward layer of a router, its experts, and perhaps an expert that every token uses."""

    def __init__(self, spec: expert_specs.MixtureOfExperts) -> None:
        super().__init__()
        self.spec = spec
        self.add_module(spec.router_name, build_linear(spec.router()))
        self.experts = Experts(spec.experts)
        if spec.shared:
            self.shared_expert, self.shared_expert_gate = MLP(spec.shared), build_linear(spec.shared_gate())

    def forward(self, x: Tensor, documents: Documents | None, cache: None) -> Output:
        y, auxiliary = self.experts(x, getattr(self, self.spec.router_name)(x), None, documents)
        if self.spec.shared:
            y = y + self.shared_expert(x, None, None)[0] * self.shared_expert_gate(x).sigmoid()
        return y, auxiliary


class ScaledRouter(nn.Module):
    """A router that norms and scales its input. It returns the logits, and a factor for each expert."""

    def __init__(self, spec: expert_specs.ScaledRouter) -> None:
        super().__init__()
        self.norm, self.proj = build_norm(spec.norm()), build_linear(spec.projection())
        self.scale = nn.Parameter(torch.ones(spec.width))
        self.per_expert_scale = nn.Parameter(torch.ones(spec.count))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.proj(self.norm(x) * (self.scale * x.shape[-1] ** -0.5)), self.per_expert_scale

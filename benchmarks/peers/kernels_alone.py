"""Not a trainer but a ceiling for torch in fp32: only the matrix products and the attention of a step.

They run forward and backward through the fastest path that we have. No trainer built on them is faster.
"""

import workload as w  # isort: skip (it sets the allocator up, so it comes first)

import torch
from torch import nn

from unified_trainer_torch.cpu_matmul import fast_cpu_matmul, linears
from unified_trainer_torch.layers.dispatch import Plan, attend
from unified_trainer_torch.layers.mask import Mask

BLOCK = [(w.WIDTH, w.WIDTH, 3), (w.WIDTH, w.WIDTH, 1), (w.WIDTH, w.FFN, 2), (w.FFN, w.WIDTH, 1)]
"""The inputs and outputs of linear layers, and how many of them share that input."""
groups = [
    nn.ModuleList(nn.Linear(inputs, outputs, bias=False) for _ in range(count))
    for inputs, outputs, count in [*BLOCK * w.LAYERS, (w.WIDTH, w.VOCAB, 1)]
]
rows = {size: torch.randn(w.BATCH, w.SEQ_LEN, size, requires_grad=True) for size in (w.WIDTH, w.FFN, w.VOCAB)}
heads = [torch.randn(w.BATCH, w.SEQ_LEN, w.HEADS, w.WIDTH // w.HEADS, requires_grad=True) for _ in range(3)]
causal = Plan(Mask(w.SEQ_LEN, 0, w.SEQ_LEN, torch.device("cpu")), "cpu")

meter = w.Meter()
for step in range(1, w.STEPS + 1):
    for layers in groups:
        x, upstream = rows[layers[0].in_features], rows[layers[0].out_features]
        with fast_cpu_matmul(built_in=True):
            products = linears(x, *layers)
        torch.autograd.grad(products, (x, *layers.parameters()), [upstream] * len(layers))
    for _ in range(w.LAYERS):
        torch.autograd.grad(attend(*heads, causal), heads, rows[w.WIDTH])
    if step % w.LOG_INTERVAL == 0:
        meter.report(float("nan"))

"""Not a trainer but a ceiling for torch in fp32: only the matrix products and the attention of a step.

They run forward and backward through the fastest path that we have. No trainer built on them is faster.
"""

import workload as w  # isort: skip (it sets the allocator up, so it comes first)

import torch
from torch.nn import functional as F

from unified_trainer_torch.cpu_matmul import fast_cpu_matmul
from unified_trainer_torch.layers.dispatch import Plan, attend
from unified_trainer_torch.layers.mask import Mask

LAYER = [(w.WIDTH, w.WIDTH)] * 4 + [(w.FFN, w.WIDTH)] * 2 + [(w.WIDTH, w.FFN)]
weights = [torch.randn(shape, requires_grad=True) for shape in [*LAYER * w.LAYERS, (w.VOCAB, w.WIDTH)]]
rows = {size: torch.randn(w.BATCH, w.SEQ_LEN, size, requires_grad=True) for size in (w.WIDTH, w.FFN, w.VOCAB)}
heads = [torch.randn(w.BATCH, w.SEQ_LEN, w.HEADS, w.WIDTH // w.HEADS, requires_grad=True) for _ in range(3)]
causal = Plan(Mask(w.SEQ_LEN, 0, w.SEQ_LEN, torch.device("cpu")), "cpu")

meter = w.Meter()
for step in range(1, w.STEPS + 1):
    for weight in weights:
        outputs, inputs = weight.shape
        with fast_cpu_matmul(built_in=True):
            product = F.linear(rows[inputs], weight)
        torch.autograd.grad(product, (rows[inputs], weight), rows[outputs])
    for _ in range(w.LAYERS):
        torch.autograd.grad(attend(*heads, causal), heads, rows[w.WIDTH])
    if step % w.LOG_INTERVAL == 0:
        meter.report(float("nan"))

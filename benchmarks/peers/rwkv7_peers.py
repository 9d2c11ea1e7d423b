"""RWKV-7, 6 x 256, in fp32 as it can be trained without us. Run as `rwkv7_peers.py PEER TEXT STEPS`.

`fla` and `loop` are a plain torch model with fla-core's chunked operator or a per-token loop, and `hf` is
the rwkv7-hf package, at half the batch, since its memory is the largest. `products` is no trainer but the
limit: the matrix products of a step alone, forward and backward. Each prints its steps' tokens per second.
"""

import sys
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from unified_trainer.models import RWKV7Config
from unified_trainer.utils.allocator import tune_malloc
from unified_trainer_torch.cpu_matmul import fast_cpu_matmul

PEER, TEXT, STEPS = sys.argv[1], sys.argv[2], int(sys.argv[3])
CONFIG = RWKV7Config(layers=6, width=256)
BATCH, SEQ_LEN, HEADS = 4 if PEER == "hf" else 8, 128, 4

tune_malloc()  # The allocator settings of our command line, so that they give us no edge.


def per_token_loop(*inputs: Tensor) -> Tensor:
    state, outputs = torch.zeros(BATCH, HEADS, 64, 64), []
    r, w, k, v, a, b = inputs
    for r_, d_, k_, v_, a_, b_ in zip(
        *(x[..., None].unbind(1) for x in (r, (-w.exp()).exp(), k, v, a, b)), strict=True
    ):
        state = torch.addcmul(torch.addcmul(state * d_.mT, state @ a_, b_.mT), v_, k_.mT)
        outputs.append(state @ r_)
    return torch.stack(outputs, 1).squeeze(-1)


def plain_model(weights: dict[str, Tensor], operator: Callable[..., Tensor], tokens: Tensor) -> Tensor:
    def norm(x: Tensor, name: str) -> Tensor:
        return F.layer_norm(x, [CONFIG.width], weights[f"{name}.weight"], weights[f"{name}.bias"])

    def heads(x: Tensor) -> Tensor:
        return x.unflatten(-1, (HEADS, -1))

    x = norm(F.embedding(tokens, weights["emb.weight"]), "blocks.0.ln0")
    for layer in range(CONFIG.layers):
        p = {
            name.split(".", 3)[-1]: w
            for name, w in weights.items()
            if name.startswith(f"blocks.{layer}.att.")
        }
        h = norm(x, f"blocks.{layer}.ln1")
        change = F.pad(h, (0, 0, 1, -1)) - h
        xr, xw, xk, xv, xa, xg = (torch.addcmul(h, change, p[f"x_{name}"]) for name in "rwkvag")
        r, k, v = (
            F.linear(xr, p["receptance.weight"]),
            F.linear(xk, p["key.weight"]),
            F.linear(xv, p["value.weight"]),
        )
        w = -F.softplus(-(p["w0"] + (xw @ p["w1"]).tanh() @ p["w2"])) - 0.5
        rate, g = (p["a0"] + xa @ p["a1"] @ p["a2"]).sigmoid(), (xg @ p["g1"]).sigmoid() @ p["g2"]
        if layer == 0:
            first = v
        else:
            v = v.lerp(first, (p["v0"] + xv @ p["v1"] @ p["v2"]).sigmoid())
        unit = F.normalize(heads(k * p["k_k"]), dim=-1)
        r, w, k, v = map(heads, (r, w, k * (1 + (rate - 1) * p["k_a"]), v))
        y = operator(r, w, k, v, -unit, unit * heads(rate)).reshape(-1, CONFIG.width)
        y = F.group_norm(y, HEADS, p["ln_x.weight"], p["ln_x.bias"], 64e-5).view_as(x)
        y = y + ((r * k * p["r_k"]).sum(-1, keepdim=True) * v).flatten(2)
        x, v = x + F.linear(y * g, p["output.weight"]), v.flatten(2)
        h, ffn = norm(x, f"blocks.{layer}.ln2"), f"blocks.{layer}.ffn"
        h = torch.addcmul(h, F.pad(h, (0, 0, 1, -1)) - h, weights[f"{ffn}.x_k"])
        x = x + F.linear(
            F.linear(h, weights[f"{ffn}.key.weight"]).relu().square(), weights[f"{ffn}.value.weight"]
        )
    return F.linear(norm(x, "ln_out"), weights["head.weight"])


def trainer() -> Callable[[Tensor], object]:
    if PEER == "hf":
        import rwkv7_hf

        sizes = {"vocab_size": 256, "hidden_size": 256, "num_hidden_layers": 6, "head_dim": 64}
        ranks = {"decay_low_rank_dim": 32, "a_low_rank_dim": 32, "gate_low_rank_dim": 64}
        model = rwkv7_hf.RWKV7ForCausalLM(rwkv7_hf.RWKV7Config(**sizes, **ranks, use_cache=False)).train()
        parameters, forward = list(model.parameters()), lambda tokens: model(tokens).logits
    else:
        from fla_chunks import fla_chunked

        weights = {p.name: torch.from_numpy(p.initial_value(0)).requires_grad_() for p in CONFIG.parameters()}
        operator = fla_chunked if PEER == "fla" else per_token_loop
        parameters, forward = list(weights.values()), lambda tokens: plain_model(weights, operator, tokens)
    optimizer = torch.optim.AdamW(parameters, 2e-4, fused=True)

    def step(rows: Tensor) -> None:
        F.cross_entropy(forward(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def products() -> Callable[[Tensor], object]:
    matrices = [
        p for p in CONFIG.parameters() if len(p.shape) == 2 and not p.name.endswith(("emb.weight", "r_k"))
    ]
    weights = [torch.randn(p.shape if p.decays else p.shape[::-1], requires_grad=True) for p in matrices]
    rows = {size: torch.randn(BATCH, SEQ_LEN, size, requires_grad=True) for size in (32, 64, 256, 1024)}

    def step(_: Tensor) -> None:
        for weight in weights:
            with fast_cpu_matmul(built_in=True):
                product = F.linear(rows[weight.shape[1]], weight)
            torch.autograd.grad(product, (rows[weight.shape[1]], weight), rows[len(weight)])

    return step


step = products() if PEER == "products" else trainer()
text = torch.from_numpy(np.fromfile(TEXT, np.uint8, STEPS * BATCH * (SEQ_LEN + 1))).long()
for rows in text.view(STEPS, BATCH, -1):
    start = time.perf_counter()
    step(rows)
    print(BATCH * SEQ_LEN / (time.perf_counter() - start))

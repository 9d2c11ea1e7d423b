"""A bare MLX loop: the fast operations, one compiled step, and the same BLAS as ours."""

from functools import partial

import workload as w  # isort: skip (it sets the allocator up, so it comes first)

from unified_trainer_mlx.runtime import prepare_mlx

prepare_mlx()

import mlx.core as mx  # noqa: E402
import mlx.nn as nn  # noqa: E402
import mlx.optimizers as optim  # noqa: E402

HEAD = w.WIDTH // w.HEADS


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        linear = partial(nn.Linear, bias=False)
        self.norm1, self.norm2, self.rope = nn.RMSNorm(w.WIDTH), nn.RMSNorm(w.WIDTH), nn.RoPE(HEAD)
        self.q, self.k, self.v, self.o = (linear(w.WIDTH, w.WIDTH) for _ in range(4))
        self.gate, self.up, self.down = linear(w.WIDTH, w.FFN), linear(w.WIDTH, w.FFN), linear(w.FFN, w.WIDTH)

    def __call__(self, x: mx.array) -> mx.array:
        h = self.norm1(x)
        q, k, v = (f(h).reshape(w.BATCH, -1, w.HEADS, HEAD).swapaxes(1, 2) for f in (self.q, self.k, self.v))
        mixed = mx.fast.scaled_dot_product_attention(
            self.rope(q), self.rope(k), v, scale=HEAD**-0.5, mask="causal"
        )
        x = x + self.o(mixed.swapaxes(1, 2).reshape(x.shape))
        h = self.norm2(x)
        return x + self.down(nn.silu(self.gate(h)) * self.up(h))


model = nn.Sequential(
    nn.Embedding(w.VOCAB, w.WIDTH),
    *(Layer() for _ in range(w.LAYERS)),
    nn.RMSNorm(w.WIDTH),
    nn.Linear(w.WIDTH, w.VOCAB, bias=False),
)
rates = [optim.linear_schedule(0, w.RATE, w.WARMUP), optim.cosine_decay(w.RATE, max(1, w.STEPS - w.WARMUP))]
optimizer = optim.AdamW(optim.join_schedules(rates, [w.WARMUP]), weight_decay=w.DECAY, bias_correction=True)
optimizer.init(model.trainable_parameters())
state = [model.state, optimizer.state]


def loss_of(rows: mx.array) -> mx.array:
    return nn.losses.cross_entropy(model(rows[:, :-1]), rows[:, 1:], reduction="mean")


@partial(mx.compile, inputs=state, outputs=state)
def train_step(rows: mx.array) -> mx.array:
    loss, gradients = nn.value_and_grad(model, loss_of)(rows)
    optimizer.update(model, optim.clip_grad_norm(gradients, w.CLIP)[0])
    return loss


meter = w.Meter()
for step, rows in w.batches():
    loss = train_step(mx.array(rows))
    mx.async_eval(state, loss)
    if step % w.LOG_INTERVAL == 0:
        meter.report(loss.item())

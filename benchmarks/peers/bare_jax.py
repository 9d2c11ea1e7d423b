"""A bare JAX loop: plain arrays, one jitted step with donated buffers, and a wait only when it logs."""

from functools import partial
from typing import Any

import workload as w  # isort: skip (it sets the allocator up, so it comes first)

import jax
import jax.numpy as jnp
import numpy as np
import optax

HEAD = w.WIDTH // w.HEADS
ANGLES = (np.arange(w.SEQ_LEN)[:, None, None] * 1e4 ** -(np.arange(0, HEAD, 2) / HEAD)).astype(np.float32)
random = np.random.default_rng(0)


def matrix(rows: int, columns: int) -> jax.Array:
    return jnp.asarray(random.normal(0, 0.02, (rows, columns)), jnp.float32)


def norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * scale


def rope(x: jax.Array) -> jax.Array:
    (a, b), cos, sin = jnp.split(x, 2, -1), np.cos(ANGLES), np.sin(ANGLES)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def loss_of(params: Any, rows: jax.Array) -> jax.Array:
    x = params["embed"][rows[:, :-1].ravel()]  # Flat rows are about a fifth faster on a CPU.
    for p in params["layers"]:
        h = norm(x, p["norm1"])
        q, k, v = ((h @ p[name]).reshape(w.BATCH, w.SEQ_LEN, w.HEADS, HEAD) for name in "qkv")
        x += jax.nn.dot_product_attention(rope(q), rope(k), v, is_causal=True).reshape(x.shape) @ p["o"]
        h = norm(x, p["norm2"])
        x += (jax.nn.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"]
    logits = norm(x, params["norm"]) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:].ravel()).mean()


@partial(jax.jit, donate_argnums=(0, 1))
def train_step(params: Any, state: Any, rows: jax.Array) -> tuple[Any, Any, jax.Array]:
    loss, gradients = jax.value_and_grad(loss_of)(params, rows)
    updates, state = optimizer.update(gradients, state, params)
    return optax.apply_updates(params, updates), state, loss


layers = [
    {name: matrix(w.WIDTH, w.WIDTH) for name in "qkvo"}
    | {"gate": matrix(w.WIDTH, w.FFN), "up": matrix(w.WIDTH, w.FFN), "down": matrix(w.FFN, w.WIDTH)}
    | {"norm1": jnp.ones(w.WIDTH), "norm2": jnp.ones(w.WIDTH)}
    for _ in range(w.LAYERS)
]
params = {
    "embed": matrix(w.VOCAB, w.WIDTH),
    "layers": layers,
    "norm": jnp.ones(w.WIDTH),
    "head": matrix(w.WIDTH, w.VOCAB),
}
schedule = optax.warmup_cosine_decay_schedule(0, w.RATE, w.WARMUP, max(w.STEPS, w.WARMUP + 1))
decayed = jax.tree.map(lambda leaf: leaf.ndim > 1, params)
optimizer = optax.chain(
    optax.clip_by_global_norm(w.CLIP), optax.adamw(schedule, weight_decay=w.DECAY, mask=decayed)
)
state, meter = optimizer.init(params), w.Meter()
for step, rows in w.batches():
    params, state, loss = train_step(params, state, rows)
    if step % w.LOG_INTERVAL == 0:
        meter.report(float(loss))

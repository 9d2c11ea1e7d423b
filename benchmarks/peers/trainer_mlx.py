"""MLX's `fit`, and bare compiled loops."""

from collections.abc import Callable
from functools import partial

from unified_trainer_mlx import Trainer

# isort: split
import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from small_mlp import BATCHES, MAX_NORM, RATE, SIZES, race


def new_parts() -> tuple[nn.Module, optim.Optimizer]:
    first, second, third = (nn.Linear(*size) for size in SIZES)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third), optim.Adam(RATE, bias_correction=True)


def loss(model: nn.Module, x: mx.array, y: mx.array) -> mx.array:
    return nn.losses.cross_entropy(model(x), y).mean()


def bare(evaluate: Callable[..., None]) -> Callable[[], list[object]]:
    model, optimizer = new_parts()
    state = [model.state, optimizer.state, mx.random.state]

    @partial(mx.compile, inputs=state, outputs=state)
    def step(x: mx.array, y: mx.array) -> mx.array:
        value, gradients = nn.value_and_grad(model, loss)(model, x, y)
        optimizer.update(model, optim.clip_grad_norm(gradients, MAX_NORM)[0])
        return value

    def epoch() -> list[object]:
        losses = []
        for x, y in BATCHES:
            losses.append(step(mx.array(x), mx.array(y)))
            evaluate(state, losses[-1])
        return [value.item() for value in losses]

    return epoch


race(
    {
        "ours": partial(Trainer(*new_parts(), loss, MAX_NORM, compile=True).fit, BATCHES),
        "a bare compiled loop": bare(mx.eval),
        "that, with `async_eval`": bare(mx.async_eval),
    }
)

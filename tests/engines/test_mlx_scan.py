"""MLX's loop over chunks."""

import pytest

mx = pytest.importorskip("mlx.core")

from unified_trainer.models.delta_net import CHUNK, chunked_delta_rule
from unified_trainer_mlx.layers.scan import SCAN, unstack


@pytest.mark.parametrize("count", [1, 2, 9, 70])
def test_unstacking_keeps_the_order(count):
    x = mx.arange(3 * count).reshape(3, count)
    assert [part.tolist() for part in unstack(x, 1)] == x.T.tolist()


def test_the_memory_of_the_delta_rules_gradient_is_linear_in_the_length():
    def loss(inputs):
        return chunked_delta_rule(mx, SCAN, mx.arange(CHUNK), inputs, mx.zeros((1, 1, 64, 64)), None)[0].sum()

    def peak(length):
        inputs = [
            *(mx.full((1, length, 1, 64), 0.1) for _ in "qkv"),
            *(mx.full((1, length, 1), x) for x in (-1.0, 0.5)),
        ]
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(mx.compile(mx.grad(loss))(inputs))
        mx.synchronize()
        return mx.get_peak_memory() - before

    assert peak(4096) < 16 * peak(512)  # A square would give 64. The peak varies with how far MLX runs ahead.

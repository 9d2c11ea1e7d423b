"""MLX's products of rows that are sorted by expert, by rows and by tiles, against NumPy in fp64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

mx = pytest.importorskip("mlx.core")

from unified_trainer_mlx.grouped import frozen_grouped_product, grouped_product


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize(
    "sizes", [[0, 3, 1, 0], [0, 1, 150, 0, 13, 0], [9, 9, 9, 37], [0, 0, 64], [70]], ids=str
)
def test_values_and_gradients_with_idle_and_busy_experts(sizes, trains):
    experts, random = np.repeat(np.arange(len(sizes)), sizes), np.random.RandomState(0)
    x, grad, matrices = (
        random.randn(len(experts), 7),
        random.randn(len(experts), 5),
        random.randn(len(sizes), 5, 7),
    )

    @mx.compile
    def ours(x, matrices, grad, experts):
        if not trains:
            return mx.vjp(lambda x: frozen_grouped_product(x, matrices, experts), [x], [grad])
        return mx.vjp(lambda *factors: grouped_product(*factors, experts), [x, matrices], [grad])

    arrays = (mx.array(array, mx.float32) for array in (x, matrices, grad))
    [y], gradients = ours(*arrays, mx.array(experts, mx.uint32))
    assert_allclose(y, np.einsum("ri,roi->ro", x, matrices[experts]), atol=1e-4)
    assert_allclose(gradients[0], np.einsum("ro,roi->ri", grad, matrices[experts]), atol=1e-4)
    if trains:
        assert_allclose(
            gradients[1], np.einsum("re,ro,ri->eoi", np.eye(len(sizes))[experts], grad, x), atol=1e-4
        )

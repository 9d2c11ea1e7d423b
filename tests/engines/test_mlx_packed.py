"""Each of MLX's ways to multiply by a packed matrix, against NumPy; and our quantizer against MLX's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

mx = pytest.importorskip("mlx.core")

from packed_models import FORMATS, random_packed
from unified_trainer.models.packed import Packed
from unified_trainer.models.quantizer import QuantizationConfig, quantize
from unified_trainer.utils.dtypes import numpy_dtype
from unified_trainer_mlx import frozen, grouped
from unified_trainer_mlx.packed import PackedMatrix, from_native_parts, native_parts
from unified_trainer_mlx.tensors import from_numpy, to_numpy


def on_device(packed):
    return PackedMatrix(packed.format, [from_numpy(array) for _, array in native_parts(packed)])


@pytest.fixture(params=["as on a CPU", "as on a GPU"])
def path(request, monkeypatch):
    """A CPU has MLX's quantized products too, so it can take the way of a GPU."""
    for module in (frozen, grouped) if request.param == "as on a GPU" else ():
        monkeypatch.setattr(module, "own_product_options", lambda matrix, rows: matrix.own_options)


@pytest.mark.parametrize("name", FORMATS)
def test_decoding_is_exact_and_the_rows_come_back(name):
    packed = random_packed(FORMATS[name], (2, 5, 96))
    assert_array_equal(on_device(packed).astype(mx.float32), packed.decoded())
    back = from_native_parts(packed.format, *map(to_numpy, on_device(packed).parts))
    assert_array_equal(back.rows, packed.rows)


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("in_pieces", [False, True])
def test_a_product_and_its_gradient(path, rows, in_pieces, monkeypatch):
    if in_pieces:
        monkeypatch.setattr(frozen, "PIECE_ELEMENTS", 9 * 96)
    random = np.random.RandomState(0)
    x, grad = random.randn(rows, 96), random.randn(rows, 32)
    for format in FORMATS.values():
        packed = random_packed(format, (32, 96))
        matrix, inputs = on_device(packed), [[mx.array(one, mx.float32)] for one in (x, grad)]
        [y], [grad_x] = mx.vjp(lambda x, matrix=matrix: frozen.frozen_product(x, matrix), *inputs)
        assert_allclose(y, x @ packed.decoded().T, atol=1e-4)
        assert_allclose(grad_x, grad @ packed.decoded(), atol=1e-4)


@pytest.mark.parametrize("sizes", [[0, 2, 0, 1], [9, 0, 70, 3]], ids=str)
def test_a_product_of_experts_and_its_gradient(path, sizes):
    experts, random = np.repeat(np.arange(4), sizes), np.random.RandomState(0)
    x, grad, chosen = random.randn(len(experts), 64), random.randn(len(experts), 32), mx.array(experts)
    for format in FORMATS.values():
        packed = random_packed(format, (4, 32, 64))
        matrix, inputs = on_device(packed), [[mx.array(one, mx.float32)] for one in (x, grad)]
        [y], [grad_x] = mx.vjp(lambda x, w=matrix: grouped.frozen_grouped_product(x, w, chosen), *inputs)
        assert_allclose(y, np.einsum("ri,roi->ro", x, packed.decoded()[experts]), atol=1e-4)
        assert_allclose(grad_x, np.einsum("ro,roi->ri", grad, packed.decoded()[experts]), atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(("bits", "group_size"), [(4, 64), (4, 32), (8, 128)])
def test_the_quantizer_gives_the_codes_that_mlx_does(dtype, bits, group_size):
    matrix = np.random.RandomState(0).standard_t(3, (600, 256)) / 50
    matrix[0], matrix[1], matrix[2], matrix[3] = 0, 3, np.abs(matrix[2]), -1 - np.abs(matrix[3])
    matrix = matrix.astype(numpy_dtype(dtype))
    format = QuantizationConfig(bits=bits, group_size=group_size).format_for(dtype)
    with mx.stream(mx.cpu):
        theirs = Packed.of(format, *map(to_numpy, mx.quantize(from_numpy(matrix), group_size, bits)))
    assert_array_equal(quantize(matrix, format).rows, theirs.rows)

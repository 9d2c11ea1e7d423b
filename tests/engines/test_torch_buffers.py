"""The tensors that our own operations allocate."""

import pytest

torch = pytest.importorskip("torch")

from unified_trainer_torch.buffers import empty


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("shape", [(3, 5), (301, 7, 33)])
def test_a_buffer_is_an_aligned_tensor_of_its_own(dtype, shape):
    first, second = (empty(torch.zeros(1), *shape, dtype=dtype).fill_(value) for value in (1, 2))
    assert (first.shape, first.dtype, first.data_ptr() % 64) == (shape, dtype, 0)
    assert first.is_contiguous() and first._base is None and (first + 1 == second).all()
    assert empty(first.to("meta")).is_meta

"""A packed base on torch: in pieces, in half precision, compiled, and over several processes."""

from collections import Counter

import pytest

torch = pytest.importorskip("torch")

from forks import on_ranks
from packed_models import FORMATS, packed_twins, random_packed
from support import random_batch
from torch_ranks import (
    PACKED,
    Collectives,
    compare_packed_ranks_with_one_device,
    compiling_each_block_as_one_graph,
    first_of_two_fake_groups,
    losses_of,
    packed_engine,
    step_of,
)
from unified_trainer_torch import frozen_matrix, grouped
from unified_trainer_torch.frozen_matrix import FrozenMatrix, frozen_product
from unified_trainer_torch.grouped import Groups, grouped_linear
from unified_trainer_torch.kernels.unpack_paths import packing_of


@pytest.fixture
def decoded_rows(monkeypatch):
    """The number of rows of each piece that is decoded."""
    counts, unpack = [], frozen_matrix.unpack
    monkeypatch.setattr(
        frozen_matrix, "unpack", lambda *given: counts.append(len(given[0])) or unpack(*given)
    )
    return counts


def packed_and_dense(*shape):
    packed = random_packed(FORMATS["5 bits"], shape)
    return FrozenMatrix(torch.from_numpy(packed.rows), packing_of(packed.format)), torch.from_numpy(
        packed.decoded()
    )


def assert_same_product(ours, reference, *shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).requires_grad_()
    found, expected = ours(x), reference(x)
    results = [(y, *torch.autograd.grad(y, x, expected.detach().flip(0))) for y in (found, expected)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-5)


def test_a_large_matrix_is_decoded_a_piece_at_a_time_in_both_passes(monkeypatch, decoded_rows):
    monkeypatch.setattr(frozen_matrix, "CPU_UPCAST_ELEMENTS", 256 * 64)
    matrix, dense = packed_and_dense(600, 64)
    assert_same_product(lambda x: frozen_product(x, matrix), lambda x: x @ dense.T, 20, 64)
    torch.testing.assert_close(matrix.squared_lengths(), dense.square().sum(1))
    assert decoded_rows == [256, 256, 88] * 3


@pytest.mark.parametrize(("path", "expected"), [("loop", [24, 24, 24]), ("grouped_mm", [48, 24])])
def test_idle_experts_are_not_decoded(monkeypatch, decoded_rows, path, expected):
    """A GPU's `grouped_mm` takes as many as make a piece, here two, unless all of those are idle."""
    monkeypatch.setattr(grouped, "has_kernel", lambda *_: path == "grouped_mm")
    monkeypatch.setattr(frozen_matrix, "CPU_UPCAST_ELEMENTS", 2 * 24 * 32)
    sizes, (stack, dense) = torch.tensor([0, 0, 17, 30, 0, 0, 21]), packed_and_dense(7, 24, 32)
    groups = Groups(torch.repeat_interleave(sizes), sizes.cumsum(0).int())

    def ours(x):
        return grouped_linear(x, groups, stack.stored, None, stack.packing)

    assert_same_product(ours, lambda x: (dense[groups.experts] @ x[..., None])[..., 0], 68, 32)
    assert decoded_rows == expected * 2


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", PACKED)
def test_steps_in_half_precision_and_with_dropout_are_those_of_the_decoded_base(name, precision):
    """Both round the same fp32 weights."""
    model = PACKED[name].model_copy(update={"lora": PACKED[name].lora.model_copy(update={"dropout": 0.2})})
    packed, dense = packed_twins("torch", model, precision=precision, loss_scale=8.0)
    step = step_of(random_batch())
    assert losses_of(packed, step) == pytest.approx(losses_of(dense, step), rel=1e-4)


def saved_for_backward(engine, step):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        return kept, losses_of(engine, step)


@pytest.mark.parametrize("name", PACKED)
def test_neither_autograd_nor_a_compiled_block_keeps_a_decoded_matrix(name):
    """With so few tokens, no activation has the shape of a matrix."""
    model, step = PACKED[name].model_copy(update={"layers": 1}), step_of(random_batch(1, 7))
    shapes = {tuple(sorted(one.shape[-2:])) for one in model.parameters() if one.role == "linear"}
    eager, expected = saved_for_backward(packed_engine(model), step)
    with compiling_each_block_as_one_graph():
        compiled, losses = saved_for_backward(packed_engine(model, jit_compile=True), step)
    assert losses == pytest.approx(expected, rel=1e-4)
    for kept in (eager, compiled):
        assert any(x.dtype == torch.uint8 for x in kept)
        assert not shapes & {tuple(sorted(x.shape[-2:])) for x in kept if x.is_floating_point()}


def test_rows_are_looked_up_within_a_compiled_graph():
    (matrix, dense), ids = packed_and_dense(9, 32), torch.tensor([[8, 0, 8], [1, 2, 3]])
    look_up = torch.compile(lambda: matrix.rows(ids), fullgraph=True, backend="aot_eager")
    assert torch.equal(look_up(), dense[ids])


def test_sharded_blocks_travel_as_they_are_packed():
    """FSDP2 sends a block's tensors of several types as one run of bytes. The adapters are in bf16."""
    with first_of_two_fake_groups() as assignment, Collectives() as collectives:
        engine = packed_engine(PACKED["llama"], assignment, precision="bf16")
        engine.step(step_of(random_batch()))
    expected = Counter()
    for block in engine.model.block_list():
        matrices = [x for x in block.parameters() if hasattr(x, "placements")]
        assert {x.dtype for x in matrices if not x.requires_grad} == {torch.uint8}
        expected[torch.uint8, sum(x.numel() * (2 if x.requires_grad else 1) for x in matrices)] += 2
    assert expected <= Counter(collectives.seen["allgather"])


def test_two_processes_train_as_one_does_whether_they_share_the_bytes_or_not():
    on_ranks(2, compare_packed_ranks_with_one_device)

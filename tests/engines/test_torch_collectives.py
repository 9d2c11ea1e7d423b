"""What torch's ranks send and compile. FSDP2 runs here as rank 0 of torch's fake process group."""

from collections import Counter

import pytest

torch = pytest.importorskip("torch")


from forks import on_ranks
from support import MODELS, lively_weights, random_batch
from torch_ranks import (
    ADAPTED,
    LLAMA,
    Collectives,
    compare_compiled_ranks_with_one_device,
    compiling_each_block_as_one_graph,
    engine_for,
    first_of_two_fake_groups,
    losses_of,
    step_of,
)


@pytest.fixture
def two_groups():
    with first_of_two_fake_groups() as assignment:
        yield assignment


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_blocks_travel_in_half_precision_and_groups_meet_once_a_step(two_groups, precision, dtype):
    engine = engine_for(LLAMA, two_groups, precision=precision)
    with Collectives() as collectives:
        engine.step(step_of(*[random_batch()] * 3))
    block = sum(x.size for name, x in lively_weights(LLAMA).items() if ".0." in name and x.ndim == 2)
    ends = sum(x.size for name, x in lively_weights(LLAMA).items() if "layers" not in name and x.ndim == 2)
    passes, fp32 = 3 * LLAMA.layers, torch.float32
    assert Counter(collectives.seen["allgather"]) == {(dtype, block): 2 * passes, (fp32, ends): 1}
    assert Counter(collectives.seen["reduce_scatter"]) == {(fp32, block // 2): passes, (fp32, ends // 2): 1}
    *across_groups, (_, vectors) = collectives.seen["allreduce"]
    assert Counter(across_groups) == {(fp32, block // 2): LLAMA.layers, (fp32, ends // 2): 1}
    assert vectors == 3 + (2 * LLAMA.layers + 1) * LLAMA.width


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_frozen_base_is_neither_kept_nor_gathered_wider(two_groups, precision):
    engine = engine_for(ADAPTED, two_groups, precision=precision)
    with Collectives() as collectives:
        engine.step(step_of(random_batch()))
    base = [x for x in engine.model.parameters() if x.ndim == 2 and not x.requires_grad]
    assert {x.dtype for x in base} == {torch.bfloat16}
    sent = sum(dtype.itemsize * count for dtype, count in collectives.seen["allgather"])
    factors = sum(x.numel() for x in engine.model.parameters() if x.requires_grad)
    assert 0 < sent <= 2 * (2 * sum(x.numel() for x in base) + 4 * factors)


@pytest.mark.parametrize("model", [LLAMA, MODELS["rwkv7"]], ids=["llama", "rwkv7"])
def test_the_backward_pass_keeps_no_copy_of_a_matrix(two_groups, model):
    """With so few tokens, no activation has a matrix's shape."""
    engine, kept = engine_for(model, two_groups, precision="bf16"), []
    shapes = {x.shape for x in engine.model.block_list()[1].parameters() if x.ndim == 2 and len(x) > 8}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        engine.step(step_of(random_batch(rows=1, length=8)))
    matrices = [x for x in kept if x.shape in shapes]
    assert matrices and not any(x.untyped_storage().nbytes() for x in matrices)


@pytest.mark.parametrize("model", [LLAMA, ADAPTED], ids=["whole", "lora"])
def test_compiled_blocks_train_under_fsdp2(two_groups, model):
    model = model.model_copy(update={"layers": 1})
    step = step_of(random_batch())
    with compiling_each_block_as_one_graph():
        losses = losses_of(engine_for(model, two_groups, jit_compile=True), step)
    assert losses == pytest.approx(losses_of(engine_for(model, two_groups), step), rel=1e-3)
    assert losses[-2] != losses[0]


def test_compiled_blocks_train_under_ddp():
    """The first model's block is larger than DDP's first bucket, at which it could be cut."""
    models = (
        LLAMA.model_copy(update={"layers": 1, "ffn_width": 2**12}),
        ADAPTED.model_copy(update={"layers": 1}),
    )
    on_ranks(2, compare_compiled_ranks_with_one_device, models, 1)

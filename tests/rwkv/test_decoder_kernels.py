"""The decoders' C++ kernels, against torch's own operators in fp64."""

from functools import partial

import pytest

torch = pytest.importorskip("torch")

from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from torch.nn import functional as F

from kernel_paths import needs_compiler
from support import cli, language_engine, random_batch
from unified_trainer.kernels import compilers
from unified_trainer.models import FAMILIES
from unified_trainer.models.families import GPT2Config, LlamaConfig
from unified_trainer_torch import cpu_matmul, grouped
from unified_trainer_torch.grouped import Groups, grouped_linear
from unified_trainer_torch.kernels import native
from unified_trainer_torch.kernels.autograd import TorchKernels
from unified_trainer_torch.layers import fused

pytestmark = needs_compiler


@pytest.fixture(
    scope="module",
    params=[
        (None, torch.float32),
        (None, torch.bfloat16),
        (4, torch.float32),
        (8, torch.float32),
        (16, torch.float32),
    ],
    ids=str,
)
def build(request):
    """This CPU's own, and the vector widths of others, which the compiler splits or joins as it must."""
    lanes, dtype = request.param
    if lanes is None:
        return TorchKernels(native.decoder_kernels(dtype), dtype), dtype
    flags = [*compilers.decoder_flags(native.type_name(dtype)), f"-DLANES={lanes}", "-O0", "-w"]
    return TorchKernels(native.cpu_library(compilers.DECODER_SOURCES, flags), dtype), dtype


def drawn(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [(2 * torch.randn(shape, generator=generator)).to(dtype) for shape in shapes]


def assert_same_function(ours, reference, inputs):
    y = ours(*(leaves := [x.detach().requires_grad_() for x in inputs]))
    upstream = drawn(y.shape, dtype=y.dtype)[0].flip(1)
    results = [[y, *torch.autograd.grad(y, leaves, upstream)]]
    y = reference(*(leaves := [x.double().requires_grad_() for x in inputs]))
    results.append([y, *torch.autograd.grad(y, leaves, upstream.double())])
    for x, y in zip(*results, strict=True):
        assert (x - y).abs().max() <= 1e-6 + y.abs().max() * (1e-5 if x.dtype == torch.float32 else 2**-7)


def test_the_norm(build):
    reference = lambda x, weight: F.rms_norm(x, [96], weight, 0.5)  # noqa: E731
    assert_same_function(partial(fused.norm, build[0], 0.5), reference, drawn((3, 23, 96), 96))


def test_the_layer_norm_far_from_zero(build):
    x, weight, bias = drawn((3, 23, 96), 96, 96)
    reference = lambda x, weight, bias: F.layer_norm(x, [96], weight, bias, 0.5)  # noqa: E731
    assert_same_function(partial(fused.norm, build[0], 0.5), reference, [x + 30, weight, bias])


@pytest.mark.parametrize(
    ("name", "activate"), [("silu", F.silu), ("gelu", partial(F.gelu, approximate="tanh"))]
)
def test_the_gate_of_two_tensors_and_of_two_halves(build, name, activate):
    kernels, dtype = build
    gate, up = drawn((3, 23, 96), (3, 23, 96), dtype=dtype)
    gate[0, 0, :2], up[0, 0, :2] = torch.tensor([-100, 100]), 0.1
    ours = partial(fused.gate, kernels, name)
    assert_same_function(ours, lambda gate, up: activate(gate) * up, [gate, up])
    assert_same_function(ours, lambda x: activate(x[..., :96]) * x[..., 96:], [torch.cat([gate, up], -1)])


@pytest.mark.parametrize(("size", "lengths"), [(4, [45]), (4, [1, 2, 29, 13]), (1, [45]), (7, [3, 42])])
def test_the_convolution_stays_within_rows_and_documents(build, size, lengths):
    kernels, dtype = build
    reset = torch.cat([torch.arange(length) == 0 for length in lengths]).repeat(2, 1)
    reset[:, 0] = False

    def reference(x, weight):
        documents = (F.pad(part, (size - 1, 0)) for part in x.mT.split(lengths, 2))
        return F.silu(torch.cat([F.conv1d(part, weight, groups=64) for part in documents], 2)).mT

    def ours(x, weight):
        return fused.convolution(kernels, x, weight, reset if reset.any() else None)

    assert_same_function(ours, reference, [*drawn((2, 45, 64), dtype=dtype), *drawn((64, 1, size))])


@pytest.mark.parametrize(
    ("tokens", "kv_heads", "size", "rotations", "window", "starts", "has_sinks"),
    [
        (1, 4, 32, 0, 1, [], False),
        (64, 4, 64, 1, 64, [], False),
        (71, 2, 96, 2, 71, [], True),
        (33, 1, 32, 0, 33, [], False),
        (101, 1, 32, 1, 34, [], True),
        (101, 2, 32, 2, 40, [1, 32, 33, 97], False),
    ],
)
@pytest.mark.parametrize("threads", [1, 2])
def test_attention(build, monkeypatch, threads, tokens, kv_heads, size, rotations, window, starts, has_sinks):
    kernels, dtype = build
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    [angles] = drawn((max(rotations, 1), tokens, 1, size // 2))
    is_start = torch.zeros(2, tokens, dtype=torch.bool)
    is_start[1, starts] = True
    documents, behind = is_start.cumsum(1), torch.arange(tokens)[:, None] - torch.arange(tokens)
    allowed = (behind >= 0) & (behind < window) & (documents[:, None, :, None] == documents[:, None, None])

    def turned(x):
        pairs = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles.double() * bool(rotations))
        return torch.cat([pairs.real, pairs.imag], -1)

    def reference(q, k, v, sinks=None):
        k, v = (x.repeat_interleave(4 // kv_heads, 2) for x in (k, v))
        weights = (torch.einsum("bqhd,bkhd->bhqk", turned(q), turned(k)) / size**0.5).exp() * allowed
        totals = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
        return torch.einsum("bhqk,bkhd->bqhd", weights / totals, v)

    def ours(q, k, v, sinks=None):
        reach = fused.reach_of(2, tokens, window, is_start if starts else None)
        rotation = (angles.cos(), angles.sin()) if rotations else None
        return fused.attention(kernels, q, k, v, reach, rotation, sinks)

    inputs = drawn(*[(2, tokens, heads, size) for heads in (4, kv_heads, kv_heads)], dtype=dtype)
    sinks = [torch.tensor([-3.0, 0, 7, 200])] if has_sinks else []
    assert_same_function(ours, reference, inputs + sinks)


SIZES = st.sampled_from([1, 5, 6, 17, 64, 97, 257, 530])
LAYOUTS = st.sampled_from(
    [
        lambda x: x,
        lambda x: x.T.contiguous().T,
        lambda x: x.repeat(1, 2)[:, : x.shape[1]],
        lambda x: x.repeat_interleave(2, 1)[:, ::2],
        lambda x: x[:1].expand_as(x),
        lambda x: x[:, :1].contiguous().expand_as(x),
    ]
)


@given(SIZES, SIZES, SIZES, LAYOUTS, LAYOUTS, st.integers(2, 12))
def test_the_product_of_any_shape_and_layout_on_any_number_of_threads(m, k, n, left, right, threads):
    a, b = (layout(x) for layout, x in zip((left, right), drawn((m, k), (k, n)), strict=True))
    product = partial(cpu_matmul._product, native.decoder_kernels(torch.float32), a, b)
    assert_allclose(alone := product(), a.double() @ b.double(), atol=1e-3, rtol=1e-5)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: threads)
        assert torch.equal(product(), alone)


@pytest.fixture
def always_our_product(monkeypatch):
    monkeypatch.setattr(cpu_matmul, "_why_not", lambda: None)
    monkeypatch.setattr(cpu_matmul, "_MIN_MULTIPLICATIONS", 0)


@pytest.mark.parametrize("frozen", [None, "x", "weight"])
@pytest.mark.parametrize(("shape", "sizes"), [((3, 35, 70), (300, 64, 9)), ((20, 530), (130, 130))])
def test_layers_that_share_an_input_on_any_number_of_threads(
    always_our_product, monkeypatch, frozen, shape, sizes
):
    torch.manual_seed(0)
    layers = torch.nn.ModuleList(torch.nn.Linear(shape[-1], size, bias=size < 100) for size in sizes)
    layers[0].weight.requires_grad_(frozen != "weight")
    wide = drawn(*((*shape[:-1], 2 * size) for size in (shape[-1], *sizes)))
    # Every second column, or half of each row, so that they are not contiguous
    x, *upstream = (one[..., ::2] if frozen else one.chunk(2, -1)[1] for one in wide)

    def results(x, layers):
        with cpu_matmul.fast_cpu_matmul(built_in=True):
            outputs = cpu_matmul.linears(x.requires_grad_(frozen != "x"), *layers)
        trained = [leaf for leaf in (x, *layers.parameters()) if leaf.requires_grad]
        return [*outputs, *torch.autograd.grad(outputs, trained, [y.to(x.dtype) for y in upstream])]

    ours = results(x, layers)
    assert ours[0].grad_fn.name() == "_LinearsBackward"
    for threads in (1, 3, 8):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        assert all(map(torch.equal, results(x, layers), ours))
    monkeypatch.setattr(cpu_matmul, "_why_not", lambda: "it is another CPU")
    for found, expected in zip(ours, results(x.detach().double(), layers.double()), strict=True):
        assert_allclose(found.detach(), expected.detach(), atol=2e-4)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre", "its own"])
def test_a_hook_sees_a_layer_that_shares_its_input(always_our_product, kind):
    first, second, seen = torch.nn.Linear(8, 4), torch.nn.Linear(8, 4), []
    if kind == "its own":
        second.forward = lambda x: seen.append(second) or x
    else:
        getattr(second, f"register_{kind}_hook")(lambda layer, *_: seen.append(layer))
    with cpu_matmul.fast_cpu_matmul(built_in=True):
        outputs = cpu_matmul.linears(torch.ones(32, 8, requires_grad=True), first, second)
    outputs[1].sum().backward()
    assert seen == [second]


def test_a_hook_for_all_modules_changes_layers_that_share_an_input(always_our_product):
    layers, x = (torch.nn.Linear(8, 4), torch.nn.Linear(8, 4)), torch.ones(32, 8)
    with torch.nn.modules.module.register_module_forward_hook(lambda layer, inputs, y: y + 1):
        expected = [layer(x) for layer in layers]
        with cpu_matmul.fast_cpu_matmul(built_in=True):
            torch.testing.assert_close(cpu_matmul.linears(x, *layers), expected)


def test_a_weights_gradient_takes_numpys_memory(always_our_product):
    layer = torch.nn.Linear(256, 256)
    with cpu_matmul.fast_cpu_matmul(built_in=True):
        layer(torch.ones(32, 256)).sum().backward()
    assert not layer.weight.grad.untyped_storage().resizable()  # torch's own blocks leave holes in the heap.


def test_the_product_at_each_vector_width(build):
    a, b = drawn((23, 270), (83, 270))
    for left, right in ((a, b.T), (a.T.contiguous().T, b.T.contiguous())):
        assert_allclose(cpu_matmul._product(build[0].call, left, right), a.double() @ b.double().T, atol=1e-3)


@pytest.mark.parametrize("path", ["kernel", "loop", "grouped_mm"])
@pytest.mark.parametrize(("inputs", "outputs"), [(24, 200), (272, 20)])
def test_the_grouped_product_with_idle_experts_on_any_number_of_threads(monkeypatch, path, inputs, outputs):
    monkeypatch.setattr(cpu_matmul, "_why_not", lambda: None if path == "kernel" else "it is another CPU")
    monkeypatch.setattr(grouped, "has_kernel", lambda *_: path == "grouped_mm")  # A GPU's
    monkeypatch.setattr(cpu_matmul, "_MIN_MULTIPLICATIONS", 0)
    sizes = torch.tensor([0, 1, 300, 0, 13, 0])
    groups = Groups(torch.repeat_interleave(sizes), sizes.cumsum(0).int())
    x, matrices = drawn((314, inputs), (6, outputs, inputs))

    def ours(x, matrices):
        return grouped_linear(x, groups, matrices, None)

    assert_same_function(ours, lambda x, w: (w[groups.experts] @ x[..., None])[..., 0], [x, matrices])
    alone = ours(x, matrices)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    assert torch.equal(ours(x, matrices), alone)


SHAPE = {"layers": 2, "width": 128, "heads": 4, "kv_heads": 2}
DECODER = {"attention", "norm", "gate"}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (LlamaConfig(**SHAPE), DECODER),
        (GPT2Config(layers=1, width=64, heads=2), {"attention", "norm"}),
        (FAMILIES["gemma4"](**SHAPE, sliding_window=9, experts=4, layer_input_width=64), DECODER),
        (FAMILIES["qwen3_5"](**SHAPE, full_layers=[1], linear_key_heads=2), {*DECODER, "convolution"}),
        (FAMILIES["gpt_oss"](**SHAPE, sliding_window=9, experts=4), {"attention", "norm"}),
    ],
    ids=lambda value: getattr(value, "type", ""),
)
def test_a_model_uses_them_and_does_without_a_compiler(config, expected, monkeypatch, caplog, request):
    engine, batch, called = language_engine("torch", config), random_batch(8, 64), set()
    if config.type != "gpt2":
        batch["segment_ids"] = (batch["input_ids"] < 8).cumsum(1, dtype="int32")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    library = native.decoder_kernels(torch.float32)
    with monkeypatch.context() as patch:
        patch.setattr(
            fused, "decoder_kernels", lambda _: lambda *fields: (called.add(fields[0]), library(*fields))
        )
        fast = engine.gradients(batch)
    assert called == {f"{name}_{way}" for name in expected for way in ("forward", "backward")}
    assert engine.attention_path(batch) == "C++"
    monkeypatch.setenv("CXX", "no-such-compiler")
    for cache in (native._decoder_library, native._warn_once):
        cache.cache_clear()
        request.addfinalizer(cache.cache_clear)
    for name, gradient in engine.gradients(batch).items():
        assert_allclose(fast[name], gradient, atol=1e-6 + 1e-4 * abs(gradient).max())
    assert engine.attention_path(batch).startswith("cpu ")
    assert caplog.text.count("torch's own operators, which is slower, since there is no C++ compiler") == 1


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine that trains on its CPU")
def test_doctor_says_when_they_cannot_be_built(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "Decoders: torch's own operators" in cli("doctor").stdout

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
from unified_trainer.models.families import GPT2Config, LlamaConfig
from unified_trainer_torch import cpu_matmul
from unified_trainer_torch.kernels import native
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
        return native.decoder_kernels(dtype), dtype
    flags = [*native.decoder_flags(dtype), f"-DLANES={lanes}", "-O0", "-w"]
    return native.cpu_library(native.DECODER_SOURCES, flags), dtype


def drawn(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [(2 * torch.randn(shape, generator=generator)).to(dtype) for shape in shapes]


def assert_same_function(ours, reference, inputs):
    [upstream], results = drawn(inputs[0].shape, dtype=inputs[0].dtype), []
    for function, dtype in ((ours, upstream.dtype), (reference, torch.float64)):
        y = function(*(leaves := [x.to(dtype).detach().requires_grad_() for x in inputs]))
        results.append([y, *torch.autograd.grad(y, leaves, upstream.flip(1).to(dtype))])
    for x, y in zip(*results, strict=True):
        assert (x - y).abs().max() <= 1e-6 + y.abs().max() * (1e-5 if x.dtype == torch.float32 else 2**-7)


def test_the_norm_and_the_gate(build):
    kernels, dtype = build
    reference = lambda x, weight: F.rms_norm(x, [96], weight, 0.5)  # noqa: E731
    assert_same_function(partial(fused.FusedNorm.apply, kernels, 0.5), reference, drawn((3, 23, 96), 96))
    gate, up = drawn((3, 23, 96), (3, 23, 96), dtype=dtype)
    gate[0, 0, :2] = torch.tensor([-100, 100])
    assert_same_function(partial(fused.FusedGate.apply, kernels), lambda a, b: F.silu(a) * b, [gate, up])


@pytest.mark.parametrize(
    ("tokens", "kv_heads", "size", "rotations"),
    [(1, 4, 32, 0), (64, 4, 64, 1), (71, 2, 96, 2), (33, 1, 32, 0)],
)
def test_attention(build, tokens, kv_heads, size, rotations):
    kernels, dtype = build
    [angles] = drawn((max(rotations, 1), tokens, 1, size // 2))
    rotation = (angles.cos(), angles.sin()) if rotations else (None, None)

    def turned(x):
        pairs = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles.double() * bool(rotations))
        return torch.cat([pairs.real, pairs.imag], -1)

    def reference(q, k, v):
        by_head = (x.transpose(1, 2) for x in (turned(q), turned(k), v))
        return F.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True).transpose(1, 2)

    inputs = drawn(*[(2, tokens, heads, size) for heads in (4, kv_heads, kv_heads)], dtype=dtype)
    assert_same_function(lambda *qkv: fused.FusedAttention.apply(kernels, *qkv, *rotation), reference, inputs)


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


@pytest.mark.parametrize(
    "config", [LlamaConfig(layers=2, width=128, heads=4, kv_heads=2), GPT2Config(layers=1, width=64, heads=2)]
)
def test_a_model_uses_them_and_does_without_a_compiler(config, monkeypatch, caplog, request):
    engine, batch, called = language_engine("torch", config), random_batch(8, 64), set()
    library = native.decoder_kernels(torch.float32)
    with monkeypatch.context() as patch:
        patch.setattr(
            fused, "decoder_kernels", lambda _: lambda *fields: (called.add(fields[0]), library(*fields))
        )
        fast = engine.gradients(batch)
    expected = {"attention", "norm", "gate"} if config.type == "llama" else {"attention"}
    assert called == {f"{name}_{way}" for name in expected for way in ("forward", "backward")}
    monkeypatch.setenv("CXX", "no-such-compiler")
    for cache in (native._decoder_library, native._warn_once):
        cache.cache_clear()
        request.addfinalizer(cache.cache_clear)
    for name, gradient in engine.gradients(batch).items():
        assert_allclose(fast[name], gradient, atol=1e-6 + 1e-4 * abs(gradient).max())
    assert caplog.text.count("torch's own operators, which is slower, since there is no C++ compiler") == 1
    assert torch.accelerator.is_available() or "Decoders: torch's own operators" in cli("doctor").stdout

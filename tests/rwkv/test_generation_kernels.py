"""The C++ kernels of generation on each instruction set, against torch's own operators in fp64."""

import re
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from decoding import decoded_logits
from kernel_paths import assembly, needs_compiler
from packed_models import FORMATS, random_packed
from support import MODELS, language_engine, random_batch
from unified_trainer.kernels import compilers
from unified_trainer_torch.kernels import generation, native
from unified_trainer_torch.kernels.generation import StoredProduct, cached_attention, few_norms
from unified_trainer_torch.kernels.unpack_paths import packing_of

pytestmark = needs_compiler


@pytest.fixture(scope="module", params=["AVX512", "AVX2", "four lanes, as on Arm"])
def kernels(request):
    """This CPU's own build is the real one. The others are not optimized, which takes far less time."""
    needs = {"AVX512": "avx512_vl", "AVX2": "avx2"}.get(request.param)
    if needs and not torch.cpu.get_capabilities().get(needs):
        pytest.skip(f"needs a CPU with {request.param}")
    vectors = compilers.VECTOR_FLAGS.get(request.param, ("-DLANES=4",))
    quick = [] if vectors == native.vector_flags() else ["-O0"]
    return native.cpu_library([generation.SOURCE], [*generation.compiler_flags(vectors), *quick])


def drawn(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def assert_close(found, expected):
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=2e-6 * expected.abs().max())


@pytest.mark.parametrize("dtype", generation.DENSE_TYPES, ids=str)
def test_a_dense_product_gives_each_token_the_same_bits_in_any_batch(kernels, dtype):
    x, matrix = drawn((13, 816), (39, 816))  # Two depths, and a panel and a band that are not full
    product = StoredProduct(kernels, matrix := matrix.to(dtype), None)
    assert_close(whole := product(x), x.double() @ matrix.double().T)
    for tokens in range(1, 8):
        assert torch.equal(product(x[-tokens:]), whole[-tokens:])


def test_the_threads_change_no_bit(kernels, request):
    x, matrix, down, up = drawn((7, 64), (100, 64), (4, 64), (100, 4))
    product, results = StoredProduct(kernels, matrix, None, down, up), []
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(product(x))
    assert torch.equal(*results)


def test_every_fp16_number_is_widened_exactly(kernels):
    numbers = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    found = StoredProduct(kernels, F.pad(numbers[:, None], (3, 12)), None)(torch.ones(16))
    torch.testing.assert_close(found, numbers.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("tokens", [1, 9])
def test_a_packed_product_with_an_adapter(kernels, tokens):
    x, down, up = drawn((tokens, 192), (19, 192), (22, 19))
    for format in FORMATS.values():
        matrix = random_packed(format, (22, 192))
        product = StoredProduct(kernels, torch.from_numpy(matrix.rows), packing_of(format), down, up / 99)
        merged = torch.from_numpy(matrix.decoded()) + up.double() / 99 @ down.double()
        assert_close(product(x), x.double() @ merged.T)


def test_each_expert_takes_its_own_rows(kernels):
    sizes = torch.tensor([0, 1, 8, 0, 3, 0])
    x, stack = drawn((12, 32), (6, 21, 32))
    found = StoredProduct(kernels, stack := stack.bfloat16(), None)(x, sizes.cumsum(0).int())
    assert_close(found, (stack.repeat_interleave(sizes, 0).double() @ x.double()[..., None])[..., 0])


@pytest.mark.parametrize("offset", [0, 1])
def test_the_norm(kernels, offset):
    x, weight = drawn((2, 3, 48), (48,))
    expected = F.rms_norm(x.double(), [48], weight.double() + offset, 0.1)
    assert_close(few_norms(kernels, x, weight, offset, 0.1), expected)


@pytest.mark.parametrize(
    ("size", "window", "dtype", "is_plain"),
    [(16, 64, torch.float32, True), (80, 18, torch.float32, False), (64, 5, torch.bfloat16, False)],
)
def test_attention_reads_only_what_each_row_sees(kernels, size, window, dtype, is_plain):
    starts, tokens = [37, 0, 6], 3
    q, k, v, angles, sinks = drawn((3, 40, 4, size), *[(3, 40, 2, size)] * 2, (3, 40, 1, size // 2), (4,))
    rotation, sinks = (None, None) if is_plain else ((angles.cos(), angles.sin()), sinks)

    def rotated(x):
        pairs = torch.complex(*x.double().chunk(2, -1)) * (1 if is_plain else (1j * angles.double()).exp())
        return torch.cat([pairs.real, pairs.imag], -1)

    rows, new = torch.arange(3)[:, None], torch.tensor(starts)[:, None] + torch.arange(tokens)
    keys, values = cache = torch.full((2, 3, 2, 48, size), torch.nan, dtype=dtype)
    stored = torch.stack([rotated(k), v]).to(dtype).transpose(2, 3)
    for row, start in enumerate(starts):
        seen = slice(max(0, start - window + 1), start)
        cache[:, row, :, seen] = stored[:, row, :, seen]
    given = [x[rows, new] for x in (q, k, v)], (keys, values), torch.tensor(starts, dtype=torch.int32), window
    found = cached_attention(kernels, *given, rotation and [x[rows, new] for x in rotation], sinks)

    torch.testing.assert_close(cache[:, rows, :, new], stored[:, rows, :, new])
    assert all(cache[:, row, :, start + tokens :].isnan().all() for row, start in enumerate(starts))
    keys, values = cache.double().nan_to_num().repeat_interleave(2, 2)
    behind = new[:, None, :, None] - torch.arange(48)
    scores = rotated(q)[rows, new].transpose(1, 2) @ keys.mT / size**0.5
    terms = scores.exp() * (behind >= 0) * (behind < window)
    weights = terms / (terms.sum(-1, keepdim=True) + (0 if is_plain else sinks.exp()[:, None, None]))
    assert_close(found, (weights @ values).transpose(1, 2).flatten(2))


@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-g++"), reason="needs aarch64-linux-gnu-g++")
def test_neon_compiles_to_vectors():
    code = assembly(
        "aarch64-linux-gnu-g++",
        generation.SOURCE,
        [*generation.compiler_flags(()), "-O1", "-fexpensive-optimizations"],
    )
    assert re.search(r"fmla\s+v\d+\.4s", code) and re.search(r"fcvtl\s+v\d+\.4s, v\d+\.4h", code)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine that decodes on its CPU")
def test_without_a_compiler_the_log_says_why(monkeypatch, caplog, request):
    engine, ids = language_engine("torch", MODELS["llama"]), random_batch()["input_ids"]
    expected = engine.logits(ids)[:, 14:]
    monkeypatch.setenv("CXX", "no-such-compiler")
    generation._library.cache_clear()
    request.addfinalizer(generation._library.cache_clear)
    np.testing.assert_allclose(decoded_logits(engine, ids, 14), expected, atol=1e-4)
    assert caplog.text.count("Generation runs on torch's own operators, which is slower, since there") == 1

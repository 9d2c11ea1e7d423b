"""The Triton kernel that multiplies by narrow and packed matrices, against products in fp64.

Triton's interpreter cannot compute in bf16, so products in that type are only compiled where no GPU is.
"""

import os
from importlib.util import find_spec

import pytest
import torch
from numpy.testing import assert_allclose

from decoding import decoded_logits
from kernel_paths import needs_interpreter
from packed_models import FORMATS, random_packed
from support import random_batch, run_python
from torch_ranks import ADAPTED, PACKED, lively_engine
from unified_trainer.models.packed import PackedFormat
from unified_trainer.utils.platform import FAST_MATMUL_ENV
from unified_trainer_torch.kernels import narrow_product, unpack_operator
from unified_trainer_torch.kernels.unpack_paths import packing_of

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HALVES = [torch.float16, torch.bfloat16] if DEVICE.type == "cuda" else [torch.float16]
pytestmark = pytest.mark.skipif(
    not (find_spec("triton") and (DEVICE.type == "cuda" or os.environ.get("TRITON_INTERPRET"))),
    reason="needs Triton, with a GPU or its interpreter",
)

COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from unified_trainer.models.packed import MXFP4_TABLE, PackedFormat
from unified_trainer_torch.kernels import narrow_triton as kernels
from unified_trainer_torch.kernels.unpack_paths import packing_of

for target, most, x, stored, format in (
    (80, 4, "*bf16", "*u8", PackedFormat(5, 32, "float16")),
    (80, 16, "*fp32", "*bf16", None),
    (80, 16, "*fp16", "*u8", PackedFormat(4, 32, "bfloat16", MXFP4_TABLE)),
    (90, 4, "*fp32", "*bf16", None),
    (90, 64, "*fp32", "*fp16", None),
    (90, 64, "*bf16", "*u8", PackedFormat(4, 64, "bfloat16")),
):
    constants = kernels.constants(format and packing_of(format), kernels.TILES[most])
    constants |= {} if format else {"table": None}
    types = {"x": x, "y": x, "stored": stored, "table": "*fp32"} | dict.fromkeys(constants, "constexpr")
    signature = {name: types.get(name, "i32") for name in kernels.product.arg_names}
    source = triton.compiler.ASTSource(kernels.product, signature, constants)
    built = triton.compile(source, target=GPUTarget("cuda", target, 32), options=kernels.OPTIONS).asm
    assert built["cubin"] and "tf32" not in built["ptx"] and "atom." not in built["ptx"]
    print(x, "mma." in built["ptx"])
"""


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0]))


def assert_multiplies(tokens, dtype, stored, packing, weights):
    """The error is that of fp32 sums and of one rounding. The tokens are not contiguous."""
    x = drawn(weights.shape[1], tokens).T.to(dtype)
    found = narrow_product.multiply(x.to(DEVICE), stored.to(DEVICE), packing)
    expected = x.double() @ weights.to(dtype).double().T
    assert found.dtype == dtype
    limits = {"rtol": torch.finfo(dtype).eps / 2, "atol": 2e-6 * expected.abs().max()}
    torch.testing.assert_close(found.cpu().double(), expected, **limits)


@pytest.mark.parametrize("tokens", [1, 3, 5, 17, 64])
def test_dense_matrices_of_odd_sizes(tokens):
    bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32
    for kind, dtype in (bf16, fp32), (fp16, fp32), (bf16, fp16):
        stored = drawn(35, 261).to(kind)  # Each tile is followed by one that is not full, both ways.
        assert_multiplies(tokens, dtype, stored, None, stored)


@pytest.mark.parametrize("format", [*FORMATS.values(), PackedFormat(4, 96, "float32")], ids=[*FORMATS, "96"])
def test_every_packed_format(format):
    cases = [(2, torch.float32, (9, 288)), (7, torch.float32, (33, 96))]
    for tokens, dtype, shape in cases + [(19, half, (33, 96)) for half in HALVES]:
        matrix = random_packed(format, shape)
        stored, weights = torch.from_numpy(matrix.rows), torch.from_numpy(matrix.decoded())
        assert_multiplies(tokens, dtype, stored, packing_of(format), weights)


def test_it_compiles_for_ampere_and_hopper_with_tensor_cores_only_for_half_precision():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = run_python("-c", COMPILE, env=environment)
    expected = ["*bf16 False", "*fp32 False", "*fp16 True", "*fp32 False", "*fp32 False", "*bf16 True"]
    assert done.stdout.splitlines() == expected, done.stderr


@pytest.fixture
def as_on_cuda(monkeypatch):
    """A CPU takes the GPU's way, and the choice is made anew."""
    monkeypatch.setattr(narrow_product, "DEVICES", (DEVICE.type,))
    monkeypatch.setenv(FAST_MATMUL_ENV, "0")
    caches = narrow_product.choose, narrow_product._warn_once
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def test_it_takes_few_tokens_and_a_matrix_that_would_be_converted(as_on_cuda):
    stored = torch.zeros(8, 8, dtype=torch.bfloat16, device=DEVICE)
    assert narrow_product.takes(64, torch.float32, stored, None)
    assert not narrow_product.takes(65, torch.float32, stored, None)
    assert not narrow_product.takes(1, torch.bfloat16, stored, None)
    assert not narrow_product.takes(1, torch.float32, stored.float(), None)
    assert not narrow_product.takes(1, torch.float32, stored.T, None)


@needs_interpreter
@pytest.mark.parametrize("model", [ADAPTED, PACKED["llama"]], ids=["bf16 with LoRA", "packed with DoRA"])
def test_a_decoder_multiplies_by_every_frozen_matrix_with_it(as_on_cuda, monkeypatch, model):
    engine, ids = lively_engine(model.model_copy(update={"layers": 1})), random_batch(5, 1)["input_ids"]
    multiply, seen = narrow_product.multiply, set()
    monkeypatch.setattr(narrow_product, "_is_right", lambda *_: True)  # A trial for each format takes long.
    monkeypatch.setattr(
        narrow_product, "multiply", lambda x, *matrix: seen.add(matrix[0]) or multiply(x, *matrix)
    )
    expected = engine.logits(ids)
    assert_allclose(decoded_logits(engine, ids, 0), expected, atol=1e-5 * abs(expected).max())
    assert len(seen) == 8  # Four of attention, three of the feed-forward layer, and the head


def test_a_packed_format_passes_its_trial_in_half_precision(as_on_cuda):
    assert narrow_product.choose(DEVICE, torch.float16, packing_of(FORMATS["4 bits"])) == ("triton", None)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("TF32", "the Triton kernel failed its trial: it gives other numbers"),
        ("an error", "the Triton kernel failed its trial: ZeroDivisionError"),
        ("no Triton", "Triton is not installed"),
    ],
)
def test_after_a_failed_trial_the_decoder_widens_and_says_why_once(
    as_on_cuda, monkeypatch, caplog, fault, reason
):
    def faulty(x, stored, packing):
        if fault == "an error":
            raise ZeroDivisionError
        return x.half().float() @ stored.float().T  # fp16 has the ten bits of TF32.

    monkeypatch.setattr(narrow_product, "multiply", faulty)
    if fault == "no Triton":
        monkeypatch.setattr(unpack_operator, "find_spec", lambda _: None)
    engine, ids = lively_engine(ADAPTED), random_batch(2, 3)["input_ids"]
    assert_allclose(decoded_logits(engine, ids, 1), engine.logits(ids)[:, 1:], atol=1e-4)
    assert caplog.text.count(f"Generation widens each matrix for every token, since {reason}") == 1

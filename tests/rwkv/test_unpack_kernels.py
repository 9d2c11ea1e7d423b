"""The kernels that decode packed matrices, against NumPy's decoder, bit for bit."""

import ctypes
import mmap
import os
import platform
import re
import shutil
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from kernel_paths import assembly, needs_compiler, needs_interpreter
from packed_models import FORMATS
from support import run_python
from unified_trainer.kernels import compilers
from unified_trainer.models.packed import BITS, Packed, PackedFormat, pack_codes
from unified_trainer_torch import backend
from unified_trainer_torch.device import best_device
from unified_trainer_torch.kernels import native, unpack_operator, unpack_paths
from unified_trainer_torch.kernels.unpack_paths import CPU_FLAGS, CPU_SOURCE, multiply_few, packing_of

CPU = torch.device("cpu")
EVERY_FORMAT = [
    *FORMATS.values(),
    *(PackedFormat(bits, 96, "float16", tuple(np.cos(np.arange(1 << bits)).tolist())) for bits in BITS),
    PackedFormat(4, 96, "float32"),
]
BUILDS = {
    "AVX512": compilers.VECTOR_FLAGS["AVX512"],
    "AVX2": compilers.VECTOR_FLAGS["AVX2"],
    "four lanes, as on Arm": ("-DLANES=4", "-O1"),
}

COMPILE_TRITON = """
import triton
from triton.backends.compiler import GPUTarget
from unified_trainer.models.packed import MXFP4_TABLE, PackedFormat
from unified_trainer_torch.kernels import unpack_triton as kernels

for target, out, format in (
    (75, "*fp16", PackedFormat(4, 32, "bfloat16", MXFP4_TABLE)),
    (80, "*bf16", PackedFormat(5, 32, "float16")),
    (90, "*fp32", PackedFormat(4, 64, "float32")),
):
    constants = kernels.constants(format)
    types = {"packed": "*u8", "table": "*fp32", "out": out} | dict.fromkeys(constants, "constexpr")
    signature = {name: types.get(name, "i32") for name in kernels.unpack.arg_names}
    source = triton.compiler.ASTSource(kernels.unpack, signature, constants)
    built = triton.compile(source, target=GPUTarget("cuda", target, 32), options=kernels.OPTIONS)
    print(target, len(built.asm["cubin"]) > 0, "mul.rn.f32" in built.asm["ptx"], "fma." in built.asm["ptx"])
"""


def drawn(format, rows, columns):
    """The scales use all their bits, so that a fused multiply-add shows. In fp16 some have no exponent."""
    random, shape = np.random.RandomState(0), (2, rows, columns // format.group_size)
    factors = random.normal(size=shape) * 10.0 ** random.randint(-6, 1, shape[1:])
    codes = random.randint(1 << format.bits, size=(rows, columns)).astype(np.uint8)
    return Packed.of(format, pack_codes(codes, format.bits), *factors)


def assert_decodes(path, matrix, dtype=torch.float32, device=CPU):
    """The rows start at an odd address, and the output is followed by a row that must stay as it is."""
    rows = torch.zeros(matrix.rows.size + 1, dtype=torch.uint8, device=device)[1:].view(matrix.rows.shape)
    out = torch.full((len(rows) + 1, matrix.shape[1]), 7, dtype=dtype, device=device)
    unpack_paths.PATHS[path](rows.copy_(torch.from_numpy(matrix.rows)), packing_of(matrix.format), out[:-1])
    assert torch.equal(out[:-1].cpu(), torch.from_numpy(matrix.decoded()).to(dtype)), matrix.format
    assert (out[-1] == 7).all()


@pytest.fixture(scope="module", params=BUILDS)
def library(request):
    needs = {"AVX512": "avx512_vl", "AVX2": "avx2"}.get(request.param)
    if needs and not torch.cpu.get_capabilities().get(needs):
        pytest.skip(f"needs a CPU with {request.param}")
    return native.cpu_library([CPU_SOURCE], [*CPU_FLAGS, *BUILDS[request.param]])


@pytest.fixture
def build(library, monkeypatch):
    monkeypatch.setattr(unpack_paths, "cpu_kernels", lambda: library)


@pytest.fixture
def fresh_choice():
    caches = (unpack_operator.choose, unpack_operator._warn_once, unpack_paths.cpu_kernels)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def test_torchs_own_operators_decode_every_format(monkeypatch):
    monkeypatch.setattr(unpack_paths, "_REFERENCE_WEIGHTS", 1000)
    for format in EVERY_FORMAT:
        assert_decodes("reference", drawn(format, 1, 96))
        assert_decodes("reference", drawn(format, 7, 288), torch.bfloat16)


@needs_compiler
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_each_instruction_set_decodes_every_format(build, dtype):
    for format in EVERY_FORMAT:
        assert_decodes("cpu", drawn(format, 131, 288), dtype)  # Two tasks, and a band that is not full


@needs_compiler
@pytest.mark.parametrize("tokens", [1, 4, 7])
def test_each_instruction_set_multiplies_a_few_tokens(build, tokens):
    x = torch.randn(288, tokens, generator=torch.Generator().manual_seed(0)).T
    for format in EVERY_FORMAT:
        matrix = drawn(format, 131, 288)
        expected = x.double().numpy() @ matrix.decoded().T
        found = multiply_few(x, torch.from_numpy(matrix.rows), packing_of(format))
        assert_allclose(found, expected, atol=1e-6 * abs(expected).max())


@needs_compiler
@pytest.mark.skipif(platform.system() != "Linux", reason="needs Linux's mprotect")
def test_nothing_is_read_beyond_the_last_row(build):
    """A row with one small scale ends soonest after its codes. A page that cannot be read follows it."""
    pages = torch.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), dtype=torch.uint8)
    assert (
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.data_ptr() + mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
    )
    for bits in BITS:
        matrix = drawn(PackedFormat(bits, 32, "bfloat16", tuple(range(1 << bits))), 1, 32)
        rows = pages[None, mmap.PAGESIZE - matrix.rows.size : mmap.PAGESIZE].copy_(
            torch.from_numpy(matrix.rows)
        )
        unpack_paths.PATHS["cpu"](rows, packing_of(matrix.format), out := torch.empty(1, 32))
        assert np.array_equal(out, matrix.decoded())


@needs_compiler
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
def test_avx512_compiles_to_wide_vectors_and_fuses_nothing():
    code = assembly(compilers.cpu_command()[0], CPU_SOURCE, [*CPU_FLAGS, *BUILDS["AVX512"]])
    assert re.search(r"vpsrlvd.*zmm", code) and re.search(r"vpermps.*zmm", code) and "vfmadd" not in code


@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-g++"), reason="needs aarch64-linux-gnu-g++")
def test_neon_compiles_to_vectors_and_fuses_nothing():
    code = assembly("aarch64-linux-gnu-g++", CPU_SOURCE, CPU_FLAGS)
    assert re.search(r"ushl\s+v\d+\.4s", code) and re.search(r"scvtf\s+v\d+\.4s", code)
    assert not re.search(r"\b(fmla|fmadd)\b", code)


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
@pytest.mark.skipif(
    not (torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET")), reason="needs a GPU"
)
def test_triton_decodes_every_format():
    device = best_device() if torch.cuda.is_available() else CPU
    for format in EVERY_FORMAT:
        assert_decodes("triton", drawn(format, 11, 288), device=device)  # Two tiles each way
    assert_decodes("triton", drawn(FORMATS["4 bits"], 3, 32), torch.float16, device)


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_triton_compiles_for_turing_ampere_and_hopper_and_fuses_nothing():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = run_python("-c", COMPILE_TRITON, env=environment)
    assert done.stdout.splitlines() == [f"{target} True True False" for target in (75, 80, 90)], done.stderr


@pytest.mark.parametrize(
    "path", [pytest.param("cpu", marks=needs_compiler), pytest.param("triton", marks=needs_interpreter)]
)
def test_a_kernel_is_used_only_if_it_passes_its_trial(fresh_choice, monkeypatch, path):
    monkeypatch.setitem(unpack_operator.KERNELS, "cpu", path)
    assert unpack_operator.choose(CPU, packing_of(FORMATS["6 bits"])) == (path, None)
    kernel = unpack_paths.PATHS[path]
    monkeypatch.setitem(
        unpack_paths.PATHS, path, lambda *given: (kernel(*given), given[2][-1, -1].add_(1e-3))
    )
    choice = unpack_operator.choose(CPU, packing_of(FORMATS["mxfp4"]))
    assert choice.path == "reference" and "kernel failed its trial" in str(choice)


def test_without_a_compiler_the_log_and_doctor_say_why(fresh_choice, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    matrix, expected = (
        drawn(FORMATS["4 bits"], 3, 32),
        "torch's own operators, since there is no C++ compiler",
    )
    for _ in range(2):
        out = unpack_operator.unpack(
            torch.from_numpy(matrix.rows), packing_of(matrix.format), torch.empty(3, 32)
        )
    assert np.array_equal(out, matrix.decoded()) and caplog.text.count(expected) == 1
    if not torch.accelerator.is_available():
        monkeypatch.setattr(backend, "select_path", lambda *_: "")  # The other kernels keep their choice.
        monkeypatch.setattr(backend, "describe_decoder_kernels", str)
        assert backend.describe_kernels()["Unpacking"].startswith(expected)

"""Building kernels, choosing among them, and the targets that cannot run here."""

import ctypes
import logging
import os
import platform
import re
import shutil
import subprocess
import sys
from functools import partial
from importlib.util import find_spec

import pytest
import torch

from kernel_paths import assembly, cuda_on_the_cpu, needs_compiler, needs_interpreter, shimmed
from support import DEADLINE, ROOT, cli, run_python
from unified_trainer import InputError
from unified_trainer.kernels import compilers
from unified_trainer.kernels.build import SOURCES, Unavailable, load_library
from unified_trainer.kernels.wkv7 import TOLERANCES
from unified_trainer_torch.kernels import native, wkv7_operator, wkv7_paths
from unified_trainer_torch.rwkv import wkv7
from unified_trainer_torch.rwkv.compressor import predictor

CPU = torch.device("cpu")
CPU_SOURCES = compilers.RWKV7_SOURCES
OFFICIAL_DESIGN = ROOT / "benchmarks" / "peers" / "official_design.cu"

BUILD = """
import logging, sys
from pathlib import Path
from unified_trainer.kernels import build, compilers
logging.basicConfig(level=logging.INFO)
print("ready", flush=True)
input()
print(build.load_library(compilers.cpu_command(), [Path(sys.argv[1])]).answer())
"""

COMPILE_TRITON = """
import torch, triton
from triton.backends.compiler import GPUTarget
from unified_trainer_torch.kernels import wkv7_triton as kernels

TYPES = dict.fromkeys("w state end_state d_end_state dw d_state".split(), "*fp32")
TYPES |= dict.fromkeys(("tokens", "heads", "has_resets", "save"), "i32") | {"reset": "*i1"}
for target in (80, 90):
    for kernel in (kernels.wkv7_forward, kernels.wkv7_backward):
        options = kernels.settings(64, torch.bfloat16)
        constants = {name: options.pop(name) for name in ("N", "PRODUCT", "STAGES")}
        types = TYPES | dict.fromkeys(constants, "constexpr")
        signature = {name: types.get(name, "*bf16") for name in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, signature, constants)
        built = triton.compile(source, target=GPUTarget("cuda", target, 32), options=options)
        tensor_cores = "mma" in built.asm["ptx"] and ".bf16.bf16" in built.asm["ptx"]
        print(target, len(built.asm["cubin"]) > 0, tensor_cores, built.metadata.shared <= 99 * 1024)
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("UNIFIED_TRAINER_CACHE", str(tmp_path / "cache"))
    (tmp_path / "answer.cpp").write_text('extern "C" int answer() { return 42; }')
    return tmp_path / "answer.cpp"


@needs_compiler
def test_processes_that_start_together_build_once(source):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    processes = [
        subprocess.Popen([sys.executable, "-c", BUILD, source], text=True, **pipes) for _ in range(3)
    ]
    try:
        for process in processes:
            assert process.stdout.readline() == "ready\n"
        for process in processes:
            print(file=process.stdin, flush=True)
        results = [process.communicate(timeout=DEADLINE) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [output for output, _ in results] == ["42\n"] * 3
    assert sum("Compiling" in errors for _, errors in results) == 1


@needs_compiler
def test_a_changed_source_or_a_damaged_library_is_built_again(source, tmp_path, monkeypatch):
    assert load_library(compilers.cpu_command(), [source]).answer() == 42
    [copy] = shutil.copytree(tmp_path / "cache", tmp_path / "other").rglob("*.so")
    os.truncate(copy, 2000)
    monkeypatch.setenv("UNIFIED_TRAINER_CACHE", str(tmp_path / "other"))
    assert load_library(compilers.cpu_command(), [source]).answer() == 42
    source.write_text(source.read_text().replace("42", "43"))
    assert load_library(compilers.cpu_command(), [source]).answer() == 43
    source.write_text("nonsense")
    with pytest.raises(Unavailable, match=r"failed: .*error"):
        load_library(compilers.cpu_command(), [source])


@needs_compiler
def test_a_cache_that_cannot_be_written_only_costs_time(source, monkeypatch, caplog):
    monkeypatch.setenv("UNIFIED_TRAINER_CACHE", str(source))
    assert load_library(compilers.cpu_command(), [source]).answer() == 42
    assert "Set UNIFIED_TRAINER_CACHE" in caplog.text


def test_without_a_compiler_the_log_and_doctor_say_why(fresh_choice, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    expected = "the chunked form; not the C++ kernel, since there is no C++ compiler. Install"
    wkv7(*wkv7_paths.random_inputs((1, 3, 1, 32), torch.float32, CPU))
    assert [record.levelno for record in caplog.records if expected in record.message] == [logging.WARNING]
    if not torch.accelerator.is_available():
        assert f"WKV7 in fp32: {expected}" in cli("doctor").stdout


def test_another_head_size_runs_and_the_log_lists_the_fast_ones(fresh_choice, caplog):
    assert wkv7(*wkv7_paths.random_inputs((1, 3, 1, 48), torch.float32, CPU))[1].shape == (1, 1, 48, 48)
    assert "head sizes of 32, 64, 128, and not 48" in caplog.text


@pytest.mark.parametrize(
    ("name", "message"), [("cuda", "no path on cpu"), ("cpu", "asks for the C.. kernel, but")]
)
def test_a_path_that_is_asked_for_never_gives_way(fresh_choice, monkeypatch, name, message):
    monkeypatch.setenv("UNIFIED_TRAINER_WKV7", name)
    with pytest.raises(InputError, match=message):
        wkv7(*wkv7_paths.random_inputs((1, 3, 1, 48), torch.float32, CPU))


@needs_compiler
@pytest.mark.parametrize("fault", ["running -= r * dr * 1.01f;", "running = NAN;"])
def test_a_wrong_gpu_kernel_is_not_trusted(fresh_choice, monkeypatch, tmp_path, fault):
    text = (SOURCES / "wkv7.cu").read_text()
    assert text.count("running -= r * dr;") == 1
    (tmp_path / "wrong.cu").write_text(text.replace("running -= r * dr;", fault))
    monkeypatch.setitem(wkv7_paths.KERNELS, "cuda", partial(cuda_on_the_cpu, source=tmp_path / "wrong.cu"))
    monkeypatch.setattr(wkv7_operator, "kernel_paths", lambda device, dtype: ["cuda"])
    assert "not the CUDA kernel, since it failed its trial: it is off" in str(
        wkv7_operator.select_path(CPU, torch.float32, 32)
    )


@needs_compiler
def test_cuda_uses_the_stream_that_it_is_given_and_reports_errors(monkeypatch):
    library, inputs = shimmed(32, "float32"), wkv7_paths.random_inputs((1, 3, 1, 32), torch.float32, CPU)
    monkeypatch.setitem(wkv7_paths.KERNELS, "cuda", lambda r: partial(native.on_stream, library, *place))
    place = (0, 0x1234)
    y, _ = wkv7_paths.run_kernel("cuda", inputs, torch.zeros(1, 1, 32, 32), None)
    assert ctypes.c_void_p.in_dll(library, "last_stream").value == 0x1234
    place = (0, 0x5678)
    y.sum().backward()
    assert ctypes.c_void_p.in_dll(library, "last_stream").value == 0x5678
    place = (3, 0)
    with pytest.raises(RuntimeError, match="wkv7_forward: invalid device"):
        wkv7_paths.run_kernel("cuda", inputs, torch.zeros(1, 1, 32, 32), None)


@needs_compiler
def test_the_benchmarks_kernel_of_the_official_design_is_right(monkeypatch):
    monkeypatch.setitem(wkv7_paths.KERNELS, "official", partial(cuda_on_the_cpu, source=OFFICIAL_DESIGN))
    inputs, results = wkv7_paths.random_inputs((1, 32, 2, 32), torch.float32, CPU), []
    for name in ("official", "reference"):
        y, _ = wkv7_paths.run_path(name, inputs, torch.zeros(1, 2, 32, 32), None)
        results.append([y, *torch.autograd.grad(y, inputs, inputs[0])])
    for x, y in zip(*results, strict=True):
        assert (x - y).abs().max() < 1e-3 * y.abs().max()


@pytest.mark.skipif(not compilers.find_nvcc(), reason="needs nvcc")
@pytest.mark.parametrize(
    ("source", "size", "dtype"),
    [
        (SOURCES / "wkv7.cu", 32, torch.float16),
        (SOURCES / "wkv7.cu", 64, torch.bfloat16),
        (SOURCES / "wkv7.cu", 128, torch.float32),
        (OFFICIAL_DESIGN, 64, torch.bfloat16),
    ],
)
def test_cuda_compiles_for_ampere_and_hopper(source, size, dtype):
    library = load_library(compilers.cuda_command(size, native.type_name(dtype), 80, 90), [source])
    assert all(hasattr(library, name) for name in ("wkv7_forward", "wkv7_backward", "describe_error"))


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_triton_compiles_to_bf16_tensor_cores_for_ampere_and_hopper():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = run_python("-c", COMPILE_TRITON, env=environment)
    assert done.stdout.splitlines() == ["80 True True True"] * 2 + ["90 True True True"] * 2, done.stderr


@needs_interpreter
def test_triton_would_pass_its_trial_with_products_in_bf16(monkeypatch):
    """The interpreter cannot multiply bf16, but it can multiply fp32 that has been rounded to it."""
    import triton.language as tl

    from unified_trainer_torch.kernels import wkv7_triton

    def rounded(x):
        return ((x.to(tl.int32, bitcast=True) + 0x8000) >> 16 << 16).to(tl.float32, bitcast=True)

    monkeypatch.setattr(wkv7_triton, "_product", lambda x, y, _: tl.dot(rounded(x), rounded(y)))
    assert 1e-3 < wkv7_paths.reference_error("triton", CPU, torch.float32, 64) < TOLERANCES["bfloat16"] / 2


@needs_compiler
@pytest.mark.parametrize(("lanes", "dtype"), [(4, torch.float32), (16, torch.bfloat16)])
def test_the_vector_widths_of_other_cpus_give_the_same_numbers(monkeypatch, lanes, dtype):
    """The compiler splits or joins vectors as it must, so any width runs on any CPU."""
    flags = [*compilers.rwkv7_flags(32, native.type_name(dtype)), f"-DLANES={lanes}", "-O1", "-w"]
    library = native.cpu_library([SOURCES / "wkv7_cpu.cpp"], flags)
    monkeypatch.setitem(wkv7_paths.KERNELS, "cpu", lambda r: library)
    assert wkv7_paths.reference_error("cpu", CPU, dtype, 32) < (1e-5 if dtype == torch.float32 else 2**-7)


@needs_compiler
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
@pytest.mark.parametrize("source", CPU_SOURCES + compilers.DECODER_SOURCES, ids=lambda source: source.name)
def test_avx512_compiles_to_wide_vectors(source):
    flags = [*compilers.rwkv7_flags(64, "bfloat16"), *compilers.VECTOR_FLAGS["AVX512"]]
    assert re.search(r"vfmadd\d+ps.*zmm", assembly(compilers.cpu_command()[0], source, flags))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-g++"), reason="needs aarch64-linux-gnu-g++")
def test_neon_compiles_to_vectors_and_the_coder_fuses_nothing():
    for source in CPU_SOURCES + compilers.DECODER_SOURCES:
        code = assembly("aarch64-linux-gnu-g++", source, compilers.rwkv7_flags(64, "bfloat16"))
        assert re.search(r"fmla\s+v\d+\.4s", code)
    code = assembly("aarch64-linux-gnu-g++", predictor.SOURCE, predictor.compiler_flags(64))
    assert "smull2" in code
    assert not re.search(r"\b(fmla|fmls|fn?madd|fn?msub)\b", code)

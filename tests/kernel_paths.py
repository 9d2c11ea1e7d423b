"""Runs the GPU kernels' own sources on the CPU: CUDA through a shim, and Triton in its interpreter."""

import functools
import hashlib
import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from support import DEADLINE
from unified_trainer.kernels.build import SOURCES, load_library
from unified_trainer.kernels.compilers import CUDA_SOURCE, CUDA_TYPES, cpu_command
from unified_trainer.utils.platform import cxx_compiler

SHIM = Path(__file__).parent / "rwkv" / "shim"
needs_compiler = pytest.mark.skipif(not cxx_compiler(), reason="needs a C++ compiler")
needs_interpreter = pytest.mark.skipif(
    not (find_spec("triton") and os.environ.get("TRITON_INTERPRET")), reason="needs Triton's interpreter"
)
PATHS = [
    "reference",
    "chunked",
    pytest.param("cpu", marks=needs_compiler),
    pytest.param("cuda", marks=needs_compiler),
    pytest.param("triton", marks=needs_interpreter),
]


@functools.cache
def shimmed(head_size, dtype, source=CUDA_SOURCE):
    version = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SHIM.iterdir()))).hexdigest()
    command = [
        cxx_compiler(),
        "-std=c++20",
        "-O1",
        "-shared",
        "-fPIC",
        "-pthread",
        f"-I{SHIM}",
        f"-DSHIM_{version}",
    ]
    return load_library(
        [*command, f"-DHEAD_SIZE={head_size}", f"-DSCALAR={CUDA_TYPES[dtype]}", "-xc++"], [source]
    )


def cuda_on_the_cpu(r, source=CUDA_SOURCE):
    from unified_trainer_torch.kernels.native import on_stream, type_name

    return functools.partial(on_stream, shimmed(r.shape[-1], type_name(r.dtype), source), 0, 0)


def assembly(compiler, source, flags):
    command = [compiler, *cpu_command(*flags)[1:], f"-I{SOURCES}", "-S", "-o", "-", source]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=DEADLINE).stdout

"""The compilers' commands. The sources use no framework's headers, so they build in seconds."""

import ctypes
import functools
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from unified_trainer.kernels.build import SOURCES, Unavailable, load_library
from unified_trainer.utils.platform import GET_A_COMPILER, cxx_compiler

RWKV7_SOURCES = [
    SOURCES / name for name in ("wkv7_cpu.cpp", "rwkv7_heads.cpp", "rwkv7_mix.cpp", "norm_cpu.cpp")
]
DECODER_SOURCES = [SOURCES / name for name in ("decoder_cpu.cpp", "norm_cpu.cpp", "product_cpu.cpp")]
CUDA_SOURCE = SOURCES / "wkv7.cu"
HEAD_SIZES = (32, 64, 128)
CPU_TYPES = {"float32": "float", "bfloat16": "bf16"}
CUDA_TYPES = {"float32": "float", "bfloat16": "__nv_bfloat16", "float16": "__half"}
VECTOR_FLAGS = {
    "AVX512": ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mprefer-vector-width=512"),
    "AVX2": ("-mavx2", "-mfma"),
}
"""The compiler's flags for each set of vector instructions, the widest first. NEON and SSE need none."""


@functools.cache
def cpu_info() -> Mapping[str, str]:
    """Return what Linux says of the first processor. Elsewhere it is empty."""
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    return {}


def cpu_vector_flags() -> tuple[str, ...]:
    """Return the first of `VECTOR_FLAGS` whose instructions this CPU has."""
    known = {f"-m{name}" for name in cpu_info().get("flags", "").split()}
    return next((flags for flags in VECTOR_FLAGS.values() if all(x in known or "=" in x for x in flags)), ())


def cpu_command(*flags: str) -> list[str]:
    if (compiler := cxx_compiler()) is None:
        raise Unavailable(f"there is no C++ compiler. {GET_A_COMPILER}")
    return [compiler, "-std=c++17", "-O3", "-fno-math-errno", "-shared", "-fPIC", *flags]


def decoder_flags(dtype: str) -> list[str]:
    return ["-ffp-contract=fast", f"-DSCALAR={CPU_TYPES[dtype]}"]


def rwkv7_flags(head_size: int, dtype: str) -> list[str]:
    return [*decoder_flags(dtype), f"-DHEAD_SIZE={head_size}"]


def decoder_library(dtype: str) -> ctypes.CDLL:
    """Load a decoder's kernels and the matrix product, with the widest vectors of this CPU."""
    return load_library(cpu_command(*decoder_flags(dtype), *cpu_vector_flags()), DECODER_SOURCES)


def rwkv7_library(head_size: int, dtype: str) -> ctypes.CDLL:
    """Load RWKV-7's kernels, with the widest vectors of this CPU."""
    return load_library(cpu_command(*rwkv7_flags(head_size, dtype), *cpu_vector_flags()), RWKV7_SOURCES)


def find_nvcc() -> str | None:
    """Look for nvcc in `CUDA_HOME`, on the path, in NVIDIA's wheel and in the usual folder."""
    homes = [Path(os.environ[name], "bin") for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    roots = getattr(find_spec("nvidia"), "submodule_search_locations", None) or ()
    wheels = [path for root in roots for path in Path(root).glob("cu*/bin")]
    folders = [*homes, *os.get_exec_path(), *wheels, "/usr/local/cuda/bin"]
    return shutil.which("nvcc", path=os.pathsep.join(map(str, folders)))


def cuda_command(head_size: int, dtype: str, *capabilities: int) -> list[str]:
    if (nvcc := find_nvcc()) is None:
        raise Unavailable("there is no nvcc. Install the CUDA toolkit, or name its folder in `CUDA_HOME`")
    targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in capabilities]
    libraries = f"-L{Path(nvcc).parent.parent / 'lib'}"  # Where NVIDIA's wheels keep them
    options = ["-std=c++17", "-O3", "-shared", "-Xcompiler=-fPIC", libraries]
    return [nvcc, *options, *targets, f"-DHEAD_SIZE={head_size}", f"-DSCALAR={CUDA_TYPES[dtype]}"]

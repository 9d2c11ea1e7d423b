"""The C++ and CUDA libraries. They use none of torch's headers, so they build in seconds, for any torch."""

import ctypes
import functools
import logging
import os
import shutil
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

import torch

from unified_trainer.utils.platform import FAST_MATMUL_ENV, GET_A_COMPILER, cxx_compiler, fast_matmul_allowed
from unified_trainer_torch.kernels.build import SOURCES, Argument, Unavailable, load_library, pack

_warn_once = functools.cache(logging.getLogger("unified_trainer.torch").warning)

DECODER_SOURCES = [SOURCES / "decoder_cpu.cpp", SOURCES / "product_cpu.cpp"]
HEAD_SIZES = (32, 64, 128)
CPU_TYPES = {torch.float32: "float", torch.bfloat16: "bf16"}
CUDA_TYPES = {torch.float32: "float", torch.bfloat16: "__nv_bfloat16", torch.float16: "__half"}
VECTOR_FLAGS = {
    "AVX512": ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mprefer-vector-width=512"),
    "AVX2": ("-mavx2", "-mfma"),
}
"""The compiler's flags, by torch's name for what the CPU can do. NEON and SSE need none."""

Library = Callable[..., None]
"""A loaded library: it takes a function's name, and the fields of that function's argument struct.

One for a CPU also takes the whole struct, as `packed`.
"""


def cpu_command(*flags: str) -> list[str]:
    if (compiler := cxx_compiler()) is None:
        raise Unavailable(f"there is no C++ compiler. {GET_A_COMPILER}")
    return [compiler, "-std=c++17", "-O3", "-fno-math-errno", "-shared", "-fPIC", *flags]


def vector_flags() -> tuple[str, ...]:
    return VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), ())


def cpu_library(sources: Sequence[Path], flags: Sequence[str]) -> Library:
    """Load a C++ library. Its functions run on torch's threads, so `torch.set_num_threads` applies."""
    try:
        # A library's handle also finds the symbols of those that it links to.
        threads = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    except (OSError, AttributeError) as error:
        raise Unavailable(f"this torch does not share its threads: {error}") from error
    library = load_library(cpu_command(*flags), sources)

    def call(name: str, *arguments: Argument, packed: bytes | None = None) -> None:
        if getattr(library, name)(packed or pack(*arguments), threads):
            raise RuntimeError(f"torch could not run {name} on its threads.")

    return call


def cpu_flags(head_size: int, dtype: torch.dtype) -> list[str]:
    return ["-ffp-contract=fast", f"-DHEAD_SIZE={head_size}", f"-DSCALAR={CPU_TYPES[dtype]}"]


@functools.cache
def cpu_kernels(head_size: int, dtype: torch.dtype) -> Library:
    sources = [SOURCES / "wkv7_cpu.cpp", SOURCES / "rwkv7_cpu.cpp"]
    return cpu_library(sources, [*cpu_flags(head_size, dtype), *vector_flags()])


def decoder_kernels(dtype: torch.dtype) -> Library | None:
    """Return the decoders' kernels and the matrix product, or None if they are off or cannot be built."""
    if dtype not in CPU_TYPES or not fast_matmul_allowed():
        return None
    if isinstance(library := _decoder_library(dtype), Unavailable):
        _warn_once(f"The model runs on torch's own operators, which is slower, since {library}.")
        return None
    return library


def describe_decoder_kernels() -> str:
    library = _decoder_library(torch.float32) if fast_matmul_allowed() else f"{FAST_MATMUL_ENV} is off"
    return "C++ kernels" if callable(library) else f"torch's own operators, since {library}"


@functools.cache
def _decoder_library(dtype: torch.dtype) -> Library | Unavailable:
    try:
        return cpu_library(DECODER_SOURCES, [*decoder_flags(dtype), *vector_flags()])
    except Unavailable as reason:
        return reason


def decoder_flags(dtype: torch.dtype) -> list[str]:
    return ["-ffp-contract=fast", f"-DSCALAR={CPU_TYPES[dtype]}"]


def find_nvcc() -> str | None:
    """Look for nvcc in `CUDA_HOME`, on the path, in NVIDIA's wheel and in the usual folder."""
    homes = [Path(os.environ[name], "bin") for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    roots = getattr(find_spec("nvidia"), "submodule_search_locations", None) or ()
    wheels = [path for root in roots for path in Path(root).glob("cu*/bin")]
    folders = [*homes, *os.get_exec_path(), *wheels, "/usr/local/cuda/bin"]
    return shutil.which("nvcc", path=os.pathsep.join(map(str, folders)))


def cuda_command(head_size: int, dtype: torch.dtype, *capabilities: int) -> list[str]:
    if (nvcc := find_nvcc()) is None:
        raise Unavailable("there is no nvcc. Install the CUDA toolkit, or name its folder in `CUDA_HOME`")
    targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in capabilities]
    libraries = f"-L{Path(nvcc).parent.parent / 'lib'}"  # Where NVIDIA's wheels keep them
    options = ["-std=c++17", "-O3", "-shared", "-Xcompiler=-fPIC", libraries]
    return [nvcc, *options, *targets, f"-DHEAD_SIZE={head_size}", f"-DSCALAR={CUDA_TYPES[dtype]}"]


def on_stream(library: ctypes.CDLL, device: int, stream: int, name: str, *arguments: Argument) -> None:
    if error := getattr(library, name)(pack(*arguments), pack(device, stream)):
        library.describe_error.restype = ctypes.c_char_p
        raise RuntimeError(f"CUDA could not start {name}: {library.describe_error(error).decode()}")


@functools.cache
def cuda_kernels(
    head_size: int, dtype: torch.dtype, device: torch.device, source: Path = SOURCES / "wkv7.cu"
) -> Library:
    """Load the CUDA kernels. They run on the stream that is torch's current one at each call."""
    if torch.version.hip:
        raise Unavailable("this torch is for ROCm")
    major, minor = torch.cuda.get_device_capability(device)
    library = load_library(cuda_command(head_size, dtype, 10 * major + minor), [source])

    def call(name: str, *arguments: Argument) -> None:
        with torch.cuda.device(device):
            stream = torch.cuda.current_stream()
            on_stream(library, stream.device_index, stream.cuda_stream, name, *arguments)

    return call

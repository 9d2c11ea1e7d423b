"""Calls the C++ and CUDA libraries with tensors, on torch's own threads and streams."""

import ctypes
import functools
import logging
import struct
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from unified_trainer.kernels import compilers
from unified_trainer.kernels.build import Unavailable, load_library
from unified_trainer.utils.platform import FAST_MATMUL_ENV, fast_matmul_allowed

_warn_once = functools.cache(logging.getLogger("unified_trainer.torch").warning)

CPU_TYPES = (torch.float32, torch.bfloat16)

Argument = Tensor | int | float | None
Library = Callable[..., None]
"""A loaded library: it takes a function's name, and the fields of that function's argument struct.

One for a CPU also takes the whole struct, as `packed`.
"""


def pack(*arguments: Argument) -> bytes:
    """Pack arguments as a C struct of pointers, `int64_t` and `double`. The tensors must outlive its use."""
    codes, values = "", []
    for value in arguments:
        codes += "d" if isinstance(value, float) else "Q"
        if type(value) is not int and isinstance(value, Tensor):  # The second test alone is slow.
            assert value.is_contiguous()
            value = value.data_ptr()
        values.append(value or 0)
    return struct.pack(codes, *values)


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def vector_flags() -> tuple[str, ...]:
    """Return the compiler's flags for the instructions that torch itself uses."""
    return compilers.VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), ())


def cpu_library(sources: Sequence[Path], flags: Sequence[str]) -> Library:
    """Load a C++ library. Its functions run on torch's threads, so `torch.set_num_threads` applies."""
    try:
        # A library's handle also finds the symbols of those that it links to.
        threads = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    except (OSError, AttributeError) as error:
        raise Unavailable(f"this torch does not share its threads: {error}") from error
    library = load_library(compilers.cpu_command(*flags), sources)

    def call(name: str, *arguments: Argument, packed: bytes | None = None) -> None:
        if getattr(library, name)(packed or pack(*arguments), threads):
            raise RuntimeError(f"torch could not run {name} on its threads.")

    return call


@functools.cache
def cpu_kernels(head_size: int, dtype: torch.dtype) -> Library:
    flags = compilers.rwkv7_flags(head_size, type_name(dtype))
    return cpu_library(compilers.RWKV7_SOURCES, [*flags, *vector_flags()])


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
        return cpu_library(
            compilers.DECODER_SOURCES, [*compilers.decoder_flags(type_name(dtype)), *vector_flags()]
        )
    except Unavailable as reason:
        return reason


def on_stream(library: ctypes.CDLL, device: int, stream: int, name: str, *arguments: Argument) -> None:
    if error := getattr(library, name)(pack(*arguments), pack(device, stream)):
        library.describe_error.restype = ctypes.c_char_p
        raise RuntimeError(f"CUDA could not start {name}: {library.describe_error(error).decode()}")


@functools.cache
def cuda_kernels(
    head_size: int, dtype: torch.dtype, device: torch.device, source: Path = compilers.CUDA_SOURCE
) -> Library:
    """Load the CUDA kernels. They run on the stream that is torch's current one at each call."""
    if torch.version.hip:
        raise Unavailable("this torch is for ROCm")
    major, minor = torch.cuda.get_device_capability(device)
    library = load_library(compilers.cuda_command(head_size, type_name(dtype), 10 * major + minor), [source])

    def call(name: str, *arguments: Argument) -> None:
        with torch.cuda.device(device):
            stream = torch.cuda.current_stream()
            on_stream(library, stream.device_index, stream.cuda_stream, name, *arguments)

    return call

"""Makes one shared library take its symbols from another, and no other library in the process.

`RTLD_GLOBAL` would do it for all of them: torch, say, would drop its own BLAS and round differently. So we
load a stub that holds no code and only needs the two libraries. The loader searches them in that order, for
the members of that group alone.
"""

import ctypes
import os
import struct
import tempfile
from pathlib import Path

_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK, _READ_WRITE = 1, 2, 0x6474E551, 6
_DT_NULL, _DT_NEEDED, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ = 0, 1, 5, 6, 10


def load_with(library: Path, provider: str) -> None:
    """Load a 64-bit ELF `library`, preferring the symbols of `provider`. Raises `OSError` if either fails."""
    with library.open("rb") as file:
        identity = file.read(24)  # The magic number, file type, processor and version
    with tempfile.NamedTemporaryFile(suffix=".so") as stub:
        stub.write(_stub(identity, os.fsencode(provider), os.fsencode(library)))
        stub.flush()
        ctypes.CDLL(stub.name)


def _stub(identity: bytes, first: bytes, second: bytes) -> bytes:
    """Return an ELF file: the header, three segment headers, six dynamic entries, a null symbol, names."""
    names = b"\0".join([b"", first, second, b""])
    dynamic = 64 + 3 * 56
    symbols = dynamic + 6 * 16
    strings = symbols + 24
    header = identity + struct.pack("=3QI6H", 0, 64, 0, 0, 64, 56, 3, 0, 0, 0)
    segments = [(_PT_LOAD, 0, strings + len(names)), (_PT_DYNAMIC, dynamic, 6 * 16), (_PT_GNU_STACK, 0, 0)]
    entries = [(_DT_NEEDED, 1), (_DT_NEEDED, len(first) + 2), (_DT_SYMTAB, symbols)]
    entries += [(_DT_STRTAB, strings), (_DT_STRSZ, len(names)), (_DT_NULL, 0)]
    parts = [
        struct.pack("=2I6Q", kind, _READ_WRITE, *[at] * 3, *[size] * 2, 65536) for kind, at, size in segments
    ]
    parts += [struct.pack("=2Q", *entry) for entry in entries]
    return b"".join([header, *parts, bytes(24), names])

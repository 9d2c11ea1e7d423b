"""Gathers numbers and bytes from all processes, through the one collective that each backend supplies."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.int32]
GatherArrays = Callable[[Words], Words]
"""An all-gather on the host, from each process's [words] to [ranks, words]."""

_PIECE_BYTES = (1 << 10, 1 << 14, 1 << 18)
"""The sizes in which bytes travel. They are few, since JAX compiles a program for each."""


def gather_number(gather: GatherArrays, number: int) -> list[int]:
    """Return every rank's 32-bit integer."""
    return gather(np.array([number], np.int32))[:, 0].tolist()


def gather_bytes(content: bytes, gather: GatherArrays) -> list[bytes]:
    """Return every rank's content."""
    lengths = gather_number(gather, len(content))
    size = next((size for size in _PIECE_BYTES if size >= max(lengths)), _PIECE_BYTES[-1])
    pieces = (bytearray(content[at : at + size].ljust(size)) for at in range(0, max(lengths), size))
    rounds = [gather(np.frombuffer(piece, np.int32)) for piece in pieces]
    return [
        b"".join(words[rank].tobytes() for words in rounds)[:length] for rank, length in enumerate(lengths)
    ]


def broadcast(content: bytes, gather: GatherArrays) -> str:
    """Return rank 0's text on every rank."""
    return gather_bytes(content, gather)[0].decode()

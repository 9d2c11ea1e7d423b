"""The bytes of an archive. This is a stored format, described in docs/compression.md."""

import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np
from numpy.typing import NDArray

from unified_trainer.jobs.compress import MAX_SEGMENT_BYTES
from unified_trainer.utils.errors import InputError

MAGIC, VERSION = b"UTRZ", 1
MAX_SEGMENTS = 64
DIGEST_BYTES = 16

_HEADER = struct.Struct("<4sB8s")
"""The magic, the version, and the model's fingerprint."""
_BLOCK = struct.Struct("<IHI")
"""The plain bytes, the segments, and the bytes that follow. The last block has none but the file's digest."""
_CRC = struct.Struct("<I")


@dataclass(frozen=True)
class BlockLayout:
    """A block of bytes as segments of one length, but for a shorter last one."""

    size: int
    segments: int

    @property
    def length(self) -> int:
        return -(-self.size // self.segments)

    def active(self, step: int) -> int:
        """Return the number of segments that have a byte at this step."""
        return (self.size - step - 1) // self.length + 1

    def rows(self, data: bytes, fill: int) -> NDArray[np.int32]:
        flat = np.full(self.segments * self.length, fill, np.int32)
        flat[: self.size] = np.frombuffer(data, np.uint8)
        return flat.reshape(self.segments, self.length)


def plain_blocks(source: IO[bytes], segment_bytes: int) -> Iterator[tuple[BlockLayout, bytes]]:
    while data := source.read(MAX_SEGMENTS * segment_bytes):
        yield BlockLayout(len(data), -(-len(data) // segment_bytes)), data


class ArchiveWriter:
    """Writes an archive. Each record is followed by the CRC-32 of all the records so far."""

    def __init__(self, sink: IO[bytes], fingerprint: bytes) -> None:
        self._sink = sink
        self._crc = self.size = 0
        self._record(_HEADER.pack(MAGIC, VERSION, fingerprint))

    def block(self, layout: BlockLayout, payload: bytes) -> None:
        self._record(_BLOCK.pack(layout.size, layout.segments, len(payload)) + payload)

    def end(self, digest: bytes) -> None:
        self.block(BlockLayout(0, 0), digest[:DIGEST_BYTES])

    def _record(self, record: bytes) -> None:
        self._crc = zlib.crc32(record, self._crc)
        self.size += self._sink.write(record + _CRC.pack(self._crc))


class ArchiveReader:
    """Reads an archive, and gives out nothing that has not passed its checksum."""

    def __init__(self, source: IO[bytes]) -> None:
        self._source = source
        header = source.read(_HEADER.size)
        if not header or not MAGIC.startswith(header[: len(MAGIC)]):
            raise InputError(
                "it is no archive of `unified-trainer compress`, or its start is damaged. Name one."
            )
        self._crc, self.size = zlib.crc32(header), len(header)
        self._check()
        _, version, self.fingerprint = _HEADER.unpack(header)
        if version != VERSION:
            raise InputError(
                f"it has version {version}, but this release reads {VERSION}. Upgrade unified-trainer."
            )
        self.digest = b""

    def blocks(self) -> Iterator[tuple[BlockLayout, bytes]]:
        """Yield each block's layout and payload. After the last, `digest` is that of the plain file."""
        while True:
            size, segments, payload_bytes = _BLOCK.unpack(self._read(_BLOCK.size))
            is_possible = 0 < segments <= min(size, MAX_SEGMENTS) and size <= segments * MAX_SEGMENT_BYTES
            if size and not is_possible:
                raise self._damaged("a block has an impossible layout")
            if payload_bytes > 4 * size + DIGEST_BYTES or payload_bytes % 4:  # A byte takes at most 24 bits.
                raise self._damaged("a block has an impossible length")
            payload = self._read(payload_bytes)
            self._check()
            if not size:
                break
            yield BlockLayout(size, segments), payload
        if self._source.read(1):
            raise self._damaged("more bytes follow its end")
        self.digest = payload

    def _read(self, count: int, *, in_crc: bool = True) -> bytes:
        data = self._source.read(count)
        self.size += len(data)
        if len(data) < count:
            raise self._damaged("it is cut short")
        self._crc = zlib.crc32(data, self._crc) if in_crc else self._crc
        return data

    def _check(self) -> None:
        if self._read(_CRC.size, in_crc=False) != _CRC.pack(self._crc):
            raise self._damaged("a checksum does not match")

    def _damaged(self, reason: str) -> InputError:
        return InputError(f"the archive is damaged by byte {self.size:,}: {reason}. Restore it from a copy.")

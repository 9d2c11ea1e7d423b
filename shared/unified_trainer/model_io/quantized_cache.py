"""Keeps the matrices that `model.quantization` has packed, each in a file of its own."""

import hashlib
import logging
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from unified_trainer.engine.protocol import Array
from unified_trainer.models.packed import Packed, PackedFormat
from unified_trainer.models.quantizer import quantize
from unified_trainer.utils.files import scratch_path
from unified_trainer.utils.platform import cache_folder

log = logging.getLogger(__name__)

_VERSION = 1
_CHECKSUM_BYTES = 4


class QuantizedCache:
    """The packed matrices of one base. A file has the rows and their CRC; a damaged one is made again."""

    def __init__(self, fingerprint: str) -> None:
        self.folder = cache_folder() / "quantized" / f"{fingerprint[:32]}-v{_VERSION}"
        self._can_write, self._has_told = True, False

    def packed(
        self, name: str, shape: tuple[int, ...], format: PackedFormat, read: Callable[[], Array]
    ) -> Packed:
        """Return the matrix that `read` gives, quantized. The processes of a run make each one only once."""
        key = hashlib.sha256(name.encode()).hexdigest()[:24]
        file = self.folder / f"{key}-{format.bits}-{format.group_size}"
        if found := _read(file, shape, format):
            return found
        if not self._has_told:
            self._has_told = True
            log.info("Quantizing the base to %s bits. The result is kept in %s.", format.bits, self.folder)
        made = None
        try:
            if self._can_write:
                self.folder.mkdir(parents=True, exist_ok=True)
                with FileLock(self.folder / ".lock"):
                    if not (made := _read(file, shape, format)):
                        _write(file, made := quantize(read(), format))
        except OSError as error:
            self._can_write = False
            log.warning("The quantized base cannot be kept, so the next start quantizes it again: %s", error)
        return made or quantize(read(), format)


def _checksum(rows: Array) -> bytes:
    return zlib.crc32(rows.data).to_bytes(_CHECKSUM_BYTES, "little")


def _read(file: Path, shape: tuple[int, ...], format: PackedFormat) -> Packed | None:
    with suppress(OSError, ValueError):
        content = np.fromfile(file, np.uint8)
        rows = content[:-_CHECKSUM_BYTES].reshape(format.packed_shape(shape))
        if _checksum(rows) == content[-_CHECKSUM_BYTES:].tobytes():
            return Packed(format, rows)
    return None


def _write(file: Path, packed: Packed) -> None:
    """Write without waiting for the disk, since the checksum shows what a power cut has lost."""
    scratch = scratch_path(file)
    try:
        with scratch.open("wb") as opened:
            opened.writelines([packed.rows.data, _checksum(packed.rows)])
        scratch.replace(file)
    finally:
        scratch.unlink(missing_ok=True)

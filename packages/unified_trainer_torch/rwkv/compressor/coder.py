"""Compresses and restores streams, one block at a time, with all the segments of a block as a batch."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import IO

import constriction
import numpy as np
from numpy.typing import NDArray

from unified_trainer.jobs.compress import SEGMENT_BYTES
from unified_trainer.models import RWKV7Config
from unified_trainer.utils.console import ShowProgress
from unified_trainer.utils.errors import InputError
from unified_trainer_torch.rwkv.compressor import archive
from unified_trainer_torch.rwkv.compressor.archive import ArchiveReader, ArchiveWriter, BlockLayout
from unified_trainer_torch.rwkv.compressor.arithmetic import Floats
from unified_trainer_torch.rwkv.compressor.predictor import FixedModel, fastest_predictor

# It scales its input to 2^24 - 256 and adds 1 to each. Ours add up to just that, so it rounds nothing.
_FREQUENCIES = constriction.stream.model.Categorical(perfect=False)


@dataclass
class CodingStats:
    plain_bytes: int = 0
    payload_bytes: int = 0
    archive_bytes: int = 0
    blocks: int = 0

    def add(self, layout: BlockLayout, payload: bytes) -> None:
        self.plain_bytes += layout.size
        self.payload_bytes += len(payload)
        self.blocks += 1


class Coder:
    """Compresses and restores streams with one model."""

    def __init__(self, config: RWKV7Config, weights: Mapping[str, Floats]) -> None:
        model = FixedModel(config, weights)
        self._fingerprint, self._new_predictor = model.fingerprint, fastest_predictor(model)

    def compress(
        self,
        source: IO[bytes],
        sink: IO[bytes],
        *,
        segment_bytes: int = SEGMENT_BYTES,
        progress: ShowProgress = lambda done, total: None,
    ) -> CodingStats:
        total = None
        if source.seekable():
            total = source.seek(0, os.SEEK_END)
            source.seek(0)
        writer = ArchiveWriter(sink, self._fingerprint)
        digest, stats = hashlib.sha256(), CodingStats()
        for layout, data in archive.plain_blocks(source, segment_bytes):
            encoder, rows = constriction.stream.queue.RangeEncoder(), layout.rows(data, 0)
            for symbols, frequencies, done in self._steps(layout, rows):
                encoder.encode(symbols, _FREQUENCIES, frequencies)
                progress(stats.plain_bytes + done, total)
            payload = encoder.get_compressed().astype("<u4").tobytes()
            writer.block(layout, payload)
            digest.update(data)
            stats.add(layout, payload)
        writer.end(digest.digest())
        stats.archive_bytes = writer.size
        return stats

    def decompress(
        self, source: IO[bytes], sink: IO[bytes], *, progress: ShowProgress = lambda done, total: None
    ) -> CodingStats:
        """Restore an archive's file. If this raises, discard what the sink got."""
        total = None
        if source.seekable():  # Find any damage before the slow part.
            total = sum(layout.size for layout, _ in self._open(source).blocks())
            source.seek(0)
        reader, digest, stats = self._open(source), hashlib.sha256(), CodingStats()
        wrong = InputError("it does not decode to the file that it was made from. Restore it from a copy.")
        for layout, payload in reader.blocks():
            decoder = constriction.stream.queue.RangeDecoder(np.frombuffer(payload, "<u4").astype(np.uint32))
            rows = np.zeros((layout.segments, layout.length), np.int32)
            for symbols, frequencies, done in self._steps(layout, rows):
                try:
                    symbols[:] = decoder.decode(_FREQUENCIES, frequencies)
                except AssertionError:  # How constriction reports words that no encoder writes
                    raise wrong from None
                progress(stats.plain_bytes + done, total)
            data = rows.astype(np.uint8).tobytes()[: layout.size]
            digest.update(data)
            sink.write(data)
            stats.add(layout, payload)
        if reader.digest != digest.digest()[: archive.DIGEST_BYTES]:
            raise wrong
        stats.archive_bytes = reader.size
        return stats

    def _open(self, source: IO[bytes]) -> ArchiveReader:
        reader = ArchiveReader(source)
        if reader.fingerprint != self._fingerprint:
            raise InputError(
                f"it was made with another model, whose fingerprint is {reader.fingerprint.hex()}, and not "
                f"{self._fingerprint.hex()}. Name the same checkpoint or export, with `--ema` if it had that."
            )
        return reader

    def _steps(
        self, layout: BlockLayout, rows: NDArray[np.int32]
    ) -> Iterator[tuple[NDArray[np.int32], NDArray[np.float64], int]]:
        """Yield each column, as a view that a decoder fills, with its frequencies and the bytes done."""
        predict = self._new_predictor(layout.segments)
        previous, done = np.zeros(layout.segments, np.int32), 0
        for step in range(layout.length):
            active = layout.active(step)
            frequencies = predict(previous)[:active]
            if not np.isfinite(frequencies).all():
                raise InputError("the model's output for it is not finite. Name an earlier checkpoint.")
            done += active
            yield rows[:active, step], frequencies, done
            previous = rows[:, step]

"""Proves an exported model as a compressor."""

import logging
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from torch.nn import functional as F

from unified_trainer.engine.protocol import NO_TARGET, Array
from unified_trainer.jobs.compress import SEGMENT_BYTES
from unified_trainer.model_io.rwkv_file import RWKVFile
from unified_trainer.models import RWKV7Config
from unified_trainer.utils.errors import InputError, RunError
from unified_trainer.utils.files import sha256_of
from unified_trainer_torch.rwkv.compressor.archive import plain_blocks
from unified_trainer_torch.rwkv.compressor.coder import Coder
from unified_trainer_torch.rwkv.model import RWKV7

log = logging.getLogger("unified_trainer.torch")

_CODER_OVERHEAD = 64
"""The most bits that it takes to end a block."""
_TOKENS_AT_A_TIME = 64


def validate_roundtrip(
    export: Path, model: RWKV7Config, weights: Mapping[str, Array], path: Path
) -> tuple[float | None, float | None]:
    """Return a file's bits per byte as the export codes it, and by the trained weights' cross-entropy.

    Any predictor is lossless, a wrong one too. So the two must also agree, within 1% and 0.01.
    """
    failed = f"The round trip of {path} with {export} failed, though the weights are saved:"
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as archive:
        restored = Path(folder, "restored")
        try:
            file = RWKVFile.open(export)
            coder = Coder(file.config, dict(file.weights()))
            with path.open("rb") as source:
                stats = coder.compress(source, archive)
            archive.seek(0)
            with restored.open("wb") as sink:
                coder.decompress(archive, sink)
        except InputError as error:
            raise RunError(f"{failed} {error}") from error
        if sha256_of(restored) != sha256_of(path):
            raise RunError(f"{failed} the restored bytes differ.")
    if not (size := stats.plain_bytes):
        return None, None
    coded, expected = 8 * stats.payload_bytes / size, _cross_entropy_bits(model, weights, path) / size
    figures = f"it is coded in {coded:.4f} bits per byte, and the trained model's loss is {expected:.4f}"
    if not abs(coded - expected) <= 0.01 * expected + 0.01 + _CODER_OVERHEAD * stats.blocks / size:
        raise RunError(f"{failed} {figures}. The export is not the model that was trained.")
    log.info("%s came back whole: %s.", path, figures)
    return coded, expected


@torch.no_grad()
def _cross_entropy_bits(config: RWKV7Config, weights: Mapping[str, Array], path: Path) -> float:
    """Return a file's cross-entropy through the training path, on the segments that the compressor makes."""
    model, nats = RWKV7._with_weights(config, weights), 0.0
    with path.open("rb") as source:
        for layout, data in plain_blocks(source, SEGMENT_BYTES):
            labels = torch.from_numpy(layout.rows(data, NO_TARGET)).long()
            inputs, cache = F.pad(labels[:, :-1].clamp(min=0), (1, 0)), model.new_cache()
            chunks = (tokens.split(_TOKENS_AT_A_TIME, 1) for tokens in (inputs, labels))
            for tokens, targets in zip(*chunks, strict=True):
                logits = model(tokens, cache).flatten(0, 1)
                nats += F.cross_entropy(logits, targets.flatten(), reduction="sum").item()
    return nats / math.log(2)

"""Writes the files that `train` exports, and proves one as a compressor.

The run folder keeps a record of its exports, which is a stored format.
"""

import json
import logging
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch.nn import functional as F

from unified_trainer.engine.protocol import NO_TARGET, Array
from unified_trainer.jobs.compress import SEGMENT_BYTES
from unified_trainer.model_io.rwkv_file import RWKVFile, write_rwkv_file
from unified_trainer.models import RWKV7Config
from unified_trainer.utils.errors import InputError, RunError, write_failure
from unified_trainer.utils.files import atomic_file, sha256_of, write_atomically
from unified_trainer_torch.rwkv.compressor.archive import plain_blocks
from unified_trainer_torch.rwkv.compressor.coder import Coder
from unified_trainer_torch.rwkv.model import RWKV7

log = logging.getLogger("unified_trainer.torch")

_RECORD, _VERSION = "exports.json", 1
_CODER_OVERHEAD = 64
"""The most bits that it takes to end a block."""
_TOKENS_AT_A_TIME = 64


def run_beside(export: Path) -> Path:
    return export.with_suffix(".run")


def exported_step(export: Path) -> int | None:
    """Return the step of the run beside an export at which this very file was written."""
    return exported_steps(export).get(sha256_of(export))


def exported_steps(export: Path) -> dict[str, int]:
    """Return the step of each export of that run, by the file's SHA-256."""
    path = run_beside(export) / _RECORD
    if not path.exists():
        return {}
    try:
        record = json.loads(path.read_bytes())
        version, steps = record["version"], dict(record["steps"])
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged. Restore it from a copy, or remove it.") from None
    if version != _VERSION:
        raise InputError(
            f"{path} has version {version}, but this release reads {_VERSION}. Upgrade unified-trainer."
        )
    return steps


def write_export(export: Path, step: int, model: RWKV7Config, weights: Mapping[str, Array]) -> None:
    """Write an export. Its record is written first, so that it knows whichever file a kill leaves."""
    try:
        run_beside(export).mkdir(parents=True, exist_ok=True)
        with atomic_file(export) as scratch:
            write_rwkv_file(scratch, export.suffix, model, weights)
            record = {"version": _VERSION, "steps": exported_steps(export) | {sha256_of(scratch): step}}
            write_atomically(run_beside(export) / _RECORD, json.dumps(record, indent=1) + "\n")
    except (OSError, SafetensorError) as error:
        raise write_failure(export, error) from error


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

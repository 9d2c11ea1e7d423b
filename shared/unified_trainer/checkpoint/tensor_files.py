"""Writes the safetensors files of a checkpoint: one for each group, or one for each group and device."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from pydantic import BaseModel

from unified_trainer.checkpoint.folder import save_tensors
from unified_trainer.checkpoint.manifest import FileRecord, Records, Slice, TensorRecord
from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.engine.layout import TensorSpec
from unified_trainer.engine.protocol import WEIGHTS, Array, TensorSlice, TensorState
from unified_trainer.utils.errors import RunError
from unified_trainer.utils.files import sha256_of, sync

_RECEIPT = "receipt-{}.json"


class Receipt(BaseModel):
    """The list of the shards that one process has written, until the manifest replaces it."""

    slices: dict[str, dict[str, list[Slice]]] = {}
    files: dict[str, FileRecord] = {}


def _file_record(path: Path) -> FileRecord:
    return FileRecord(size=path.stat().st_size, sha256=sha256_of(path))


def write_group(folder: Path, group: str, arrays: dict[str, Array]) -> dict[str, TensorRecord]:
    file = "model.safetensors" if group == WEIGHTS else f"{group}.safetensors"
    save_tensors(folder / file, arrays)
    records = {}
    for name, array in arrays.items():
        only_slice = Slice(file=file, start=(0,) * array.ndim, shape=array.shape)
        records[name] = TensorRecord(shape=array.shape, dtype=array.dtype.name, slices=(only_slice,))
    return records


def start_unsharded(
    folder: Path, tensors: TensorState, groups: Sequence[str], is_main: bool, copies: bool
) -> Callable[[], Records]:
    """Return the function that writes each group. Without `copies`, one at a time is in host memory."""

    def read(group: str) -> dict[str, Array]:
        return {name: tensors.read(group, name) for name in tensors.layouts()[group].stored}

    if not is_main:
        for group in groups:
            read(group)  # The main process cannot read a sharded tensor alone.
        return lambda: {}
    copied = {group: read(group) for group in groups if copies}
    return lambda: {name: write_group(folder, name, copied.pop(name, {}) or read(name)) for name in groups}


def start_sharded(
    folder: Path, tensors: TensorState, groups: Sequence[str], assignment: DeviceAssignment, copies: bool
) -> Callable[[], None]:
    """Return the function that writes this process's files. With `copies`, the tensors may change first.

    Only the first `shard_size` devices write, since each further group of devices holds the same state.
    """

    def shards_of(group: str, device: int) -> dict[str, TensorSlice]:
        found = {name: tensors.local_slice(group, name, device) for name in tensors.layouts()[group].stored}
        return {name: shard for name, shard in found.items() if shard and shard.value.size}

    devices = range(assignment.first, min(assignment.first + assignment.local, assignment.shard_size))
    keys = list(itertools.product(groups, devices))
    copied = {key: shards_of(*key) for key in keys if copies}

    def write_file(receipt: Receipt, group: str, device: int) -> None:
        shards = copied.pop((group, device)) if copies else shards_of(group, device)
        if not shards:
            return
        path = folder / f"{group}.shard-{device}.safetensors"
        save_tensors(path, {name: shard.value for name, shard in shards.items()})
        sync(path)
        receipt.files[path.name] = _file_record(path)
        for name, (start, value) in shards.items():
            record = Slice(file=path.name, start=start, shape=value.shape)
            receipt.slices.setdefault(group, {}).setdefault(name, []).append(record)

    def write() -> None:
        receipt = Receipt()
        for key in keys:
            write_file(receipt, *key)
        (folder / _RECEIPT.format(assignment.first)).write_text(receipt.model_dump_json(), encoding="utf-8")

    return write


def take_receipts(folder: Path, assignment: DeviceAssignment) -> list[Receipt]:
    """Read and remove the receipts, once every process has written."""
    receipts = []
    for first in range(0, assignment.devices, assignment.local):
        path = folder / _RECEIPT.format(first)
        receipts.append(Receipt.model_validate_json(path.read_bytes()))
        path.unlink()
    return receipts


def tensor_records(specs: Mapping[str, Mapping[str, TensorSpec]], receipts: list[Receipt]) -> Records:
    """Return the records of these groups, with the slices in the receipts. Orbax's tensors have none."""
    records: Records = {group: {} for group in specs}
    for group in specs:
        for name, spec in specs[group].items():
            slices = (shard for receipt in receipts for shard in receipt.slices.get(group, {}).get(name, ()))
            records[group][name] = TensorRecord(shape=spec.shape, dtype=spec.dtype, slices=tuple(slices))
    return records


def check_slices_cover(records: Records) -> None:
    """Refuse to commit shards that leave out a part of a tensor, which would be read as zeros."""
    for group, tensors in records.items():
        for name, record in tensors.items():
            written, size = sum(math.prod(shard.shape) for shard in record.slices), math.prod(record.shape)
            if written != size:
                raise RunError(f"The shards of `{name}` in {group} have {written} of its {size} elements.")


def file_records(folder: Path, receipts: list[Receipt]) -> dict[str, FileRecord]:
    """Return the records of all files in the folder. Those in the receipts are not read again."""
    records = {name: record for receipt in receipts for name, record in receipt.files.items()}
    for file in sorted(folder.rglob("*")):
        if file.is_file() and (name := file.relative_to(folder).as_posix()) not in records:
            records[name] = _file_record(file)
    return records

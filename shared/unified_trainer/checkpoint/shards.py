"""Writes sharded state: each device's slices are files of their own, which its process writes."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from pydantic import BaseModel

from unified_trainer.checkpoint.folder import file_records, save_tensors
from unified_trainer.checkpoint.manifest import FileRecord, Records, Slice, TensorRecord
from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.engine.protocol import TensorSlice, TensorState
from unified_trainer.utils.files import sync

_RECEIPT = "receipt-{}.json"


class _Receipt(BaseModel):
    """The list of what one process has written, until the manifest replaces it."""

    slices: dict[str, dict[str, list[Slice]]] = {}
    files: dict[str, FileRecord] = {}


def start_writing(
    folder: Path, tensors: TensorState, groups: Sequence[str], assignment: DeviceAssignment, copies: bool
) -> Callable[[], Records]:
    """Return the function that writes this process's files. With `copies`, the tensors may change first."""

    def shards_of(group: str, device: int) -> dict[str, TensorSlice]:
        found = {name: tensors.local_slice(group, name, device) for name in tensors.layouts()[group].stored}
        return {name: shard for name, shard in found.items() if shard and shard.value.size}

    keys = list(itertools.product(groups, range(assignment.first, assignment.first + assignment.local)))
    copied = {key: shards_of(*key) for key in keys if copies}

    def write_file(receipt: _Receipt, group: str, device: int) -> None:
        shards = copied.pop((group, device)) if copies else shards_of(group, device)
        if not shards:
            return
        path = folder / f"{group}.shard-{device}.safetensors"
        save_tensors(path, {name: shard.value for name, shard in shards.items()})
        sync(path)
        receipt.files |= file_records(folder, [path])
        for name, (start, value) in shards.items():
            record = Slice(file=path.name, start=start, shape=value.shape)
            receipt.slices.setdefault(group, {}).setdefault(name, []).append(record)

    def write() -> Records:
        receipt = _Receipt()
        for key in keys:
            write_file(receipt, *key)
        (folder / _RECEIPT.format(assignment.first)).write_text(receipt.model_dump_json(), encoding="utf-8")
        return {}  # The records need all receipts, so `collect` makes them.

    return write


def collect(
    folder: Path, tensors: TensorState, groups: Iterable[str], assignment: DeviceAssignment
) -> tuple[Records, dict[str, FileRecord]]:
    """Return the records of all tensors and files once every process has written, and remove the receipts."""
    receipts = []
    for first in range(0, assignment.devices, assignment.local):
        path = folder / _RECEIPT.format(first)
        receipts.append(_Receipt.model_validate_json(path.read_bytes()))
        path.unlink()

    def slices_of(group: str, name: str) -> tuple[Slice, ...]:
        return tuple(record for receipt in receipts for record in receipt.slices.get(group, {}).get(name, ()))

    records = {
        group: {
            name: TensorRecord(shape=spec.shape, dtype=spec.dtype, slices=slices_of(group, name))
            for name, spec in tensors.layouts()[group].stored.items()
        }
        for group in groups
    }
    return records, {name: record for receipt in receipts for name, record in receipt.files.items()}

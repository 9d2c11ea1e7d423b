"""Sharded state: each device's slices are files of their own, which its process writes."""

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
    """What a process has written. The manifest takes its place."""

    slices: dict[str, dict[str, list[Slice]]] = {}
    files: dict[str, FileRecord] = {}


def start_writing(
    folder: Path, holder: TensorState, groups: Sequence[str], assignment: DeviceAssignment, *, copies: bool
) -> Callable[[], None]:
    """The function that it returns writes the files. With `copies`, the holder may change before that."""

    def pieces_of(group: str, device: int) -> dict[str, TensorSlice]:
        found = {name: holder.piece(group, name, device) for name in holder.layouts()[group].stored}
        return {name: piece for name, piece in found.items() if piece and piece.value.size}

    keys = [
        (group, device)
        for group in groups
        for device in range(assignment.first, assignment.first + assignment.local)
    ]
    held = {key: pieces_of(*key) for key in keys if copies}

    def write_file(receipt: _Receipt, group: str, device: int) -> None:
        if not (pieces := held.pop((group, device)) if copies else pieces_of(group, device)):
            return
        path = folder / f"{group}.shard-{device}.safetensors"
        save_tensors(path, {name: piece.value for name, piece in pieces.items()})
        sync(path)
        receipt.files |= file_records(folder, [path])
        for name, (start, value) in pieces.items():
            part = Slice(file=path.name, start=start, shape=value.shape)
            receipt.slices.setdefault(group, {}).setdefault(name, []).append(part)

    def write() -> None:
        receipt = _Receipt()
        for key in keys:
            write_file(receipt, *key)
        (folder / _RECEIPT.format(assignment.first)).write_text(receipt.model_dump_json(), encoding="utf-8")

    return write


def collect(
    folder: Path, holder: TensorState, groups: Iterable[str], assignment: DeviceAssignment
) -> tuple[Records, dict[str, FileRecord]]:
    """Once every process has written."""
    receipts = []
    for first in range(0, assignment.devices, assignment.local):
        receipts.append(_Receipt.model_validate_json((path := folder / _RECEIPT.format(first)).read_bytes()))
        path.unlink()

    def slices_of(group: str, name: str) -> tuple[Slice, ...]:
        return tuple(part for one in receipts for part in one.slices.get(group, {}).get(name, ()))

    tensors = {
        group: {
            name: TensorRecord(shape=spec.shape, dtype=spec.dtype, slices=slices_of(group, name))
            for name, spec in holder.layouts()[group].stored.items()
        }
        for group in groups
    }
    return tensors, {name: record for one in receipts for name, record in one.files.items()}

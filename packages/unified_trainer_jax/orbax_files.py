"""Stores a checkpoint's tensors in Orbax's format: one item a group, under torch's names and layouts."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from unified_trainer.checkpoint.manifest import TensorRecord
from unified_trainer.engine.protocol import Array
from unified_trainer_jax.engine import JaxEngine
from unified_trainer_jax.tensors import Tensors, as_numbers

_READ_AT_A_TIME = 1 << 26
"""The elements of the tensors that one call of Orbax reads."""


def start_saving(folder: Path, engine: JaxEngine, groups: Sequence[str]) -> Callable[[], None]:
    """Copy this process's shards to the host, and return a function that waits for the files."""
    stored = {group: _stored_tensors(engine, group) for group in groups}
    items = {group: ocp.args.StandardSave(tensors) for group, tensors in stored.items() if tensors}
    checkpointer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
    checkpointer.save(folder.resolve(), args=ocp.args.Composite(**items))

    def finish() -> None:
        try:
            checkpointer.close()
        except ValueError as error:  # TensorStore's word for a failed write
            raise OSError(str(error).partition(" [")[0]) from error

    return finish


def _stored_tensors(engine: JaxEngine, group: str) -> Tensors:
    layout, on_device = engine.layouts()[group], engine.on_device(group)
    tensors = {}
    for name, spec in layout.stored.items():
        if math.prod(spec.shape):  # Orbax refuses an empty array.
            with engine.mesh_context():
                tensor = layout.gather(name, lambda native_name: as_numbers(on_device[native_name]), jnp)
            if tensor is not on_device.get(name) and jax.default_backend() != "cpu":
                # The device should not hold a second copy of every kernel.
                tensor = jax.device_put(tensor, tensor.sharding.with_memory_kind("pinned_host"))
            tensors[_key(name)] = tensor
    return tensors


def read_group(folder: Path, records: Mapping[str, TensorRecord]) -> Iterator[tuple[str, Array]]:
    chunk: dict[str, TensorRecord] = {}
    for name, record in records.items():
        chunk[name] = record
        if sum(math.prod(record.shape) for record in chunk.values()) >= _READ_AT_A_TIME:
            yield from _read(folder, chunk).items()
            chunk = {}
    yield from _read(folder, chunk).items()


def _read(folder: Path, records: Mapping[str, TensorRecord]) -> dict[str, Array]:
    names = [name for name, record in records.items() if all(record.shape)]
    found = {}
    if wanted := {_key(name): ocp.RestoreArgs(restore_type=np.ndarray) for name in names}:
        args = ocp.args.PyTreeRestore(dict.fromkeys(wanted, 0), wanted, partial_restore=True)
        # The handler alone: a checkpointer would wait for other processes to read too.
        found = ocp.PyTreeCheckpointHandler().restore(epath.Path(folder.resolve()), args=args)
    return {
        name: np.asarray(found[_key(name)]) if all(record.shape) else np.empty(record.shape, record.dtype)
        for name, record in records.items()
    }


def _key(name: str) -> str:
    """Return the name escaped, since Orbax makes a path of it."""
    return quote(name, safe="")

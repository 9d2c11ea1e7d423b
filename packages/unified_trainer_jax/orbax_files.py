"""A checkpoint's tensors in Orbax's format: one item for each group, under torch's names and layouts."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from unified_trainer.checkpoint.manifest import Records, TensorRecord
from unified_trainer.engine.protocol import Array
from unified_trainer_jax.engine import JaxEngine
from unified_trainer_jax.tensors import Tensors, as_numbers

_READ_AT_A_TIME = 1 << 26
"""Elements."""


def start_saving(folder: Path, engine: JaxEngine, groups: Sequence[str]) -> Callable[[], Records]:
    """Returns once the host has this process's shards. The function that it returns waits for the files."""
    items = {group: ocp.args.StandardSave(tensors) for group in groups if (tensors := _stored(engine, group))}
    checkpointer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
    checkpointer.save(folder.resolve(), args=ocp.args.Composite(**items))
    records = {
        group: {
            name: TensorRecord(shape=spec.shape, dtype=spec.dtype, slices=())
            for name, spec in engine.layouts()[group].stored.items()
        }
        for group in groups
    }

    def finish() -> Records:
        try:
            checkpointer.close()
        except ValueError as error:  # TensorStore's word for a failed write
            raise OSError(str(error).partition(" [")[0]) from error
        return records

    return finish


def _stored(engine: JaxEngine, group: str) -> Tensors:
    layout, own = engine.layouts()[group], engine.on_device(group)
    tensors = {}
    for name, spec in layout.stored.items():
        if math.prod(spec.shape):  # Orbax refuses an empty array.
            with engine.mesh_context():
                tensor = layout.gather(name, lambda own_name: as_numbers(own[own_name]), jnp)
            if tensor is not own.get(name) and jax.default_backend() != "cpu":
                # The device should not hold a second copy of every kernel.
                tensor = jax.device_put(tensor, tensor.sharding.with_memory_kind("pinned_host"))
            tensors[_key(name)] = tensor
    return tensors


def read_group(folder: Path, records: Mapping[str, TensorRecord]) -> Iterator[tuple[str, Array]]:
    some: dict[str, TensorRecord] = {}
    for name, record in records.items():
        some[name] = record
        if sum(math.prod(one.shape) for one in some.values()) >= _READ_AT_A_TIME:
            yield from _read(folder, some).items()
            some = {}
    yield from _read(folder, some).items()


def _read(folder: Path, records: Mapping[str, TensorRecord]) -> dict[str, Array]:
    wanted = {
        _key(name): ocp.RestoreArgs(restore_type=np.ndarray)
        for name, one in records.items()
        if all(one.shape)
    }
    # The handler alone: a checkpointer would wait for other processes to read too.
    found = wanted and ocp.PyTreeCheckpointHandler().restore(
        epath.Path(folder.resolve()),
        args=ocp.args.PyTreeRestore(dict.fromkeys(wanted, 0), wanted, partial_restore=True),
    )
    return {
        name: np.asarray(found[_key(name)]) if all(one.shape) else np.empty(one.shape, one.dtype)
        for name, one in records.items()
    }


def _key(name: str) -> str:
    """Orbax makes a path of each name."""
    return quote(name, safe="")

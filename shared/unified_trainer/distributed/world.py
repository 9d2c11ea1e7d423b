"""The processes of a run, as their launcher describes them."""

import json
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from unified_trainer.distributed.addresses import LOOPBACK
from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.distributed.connections import connect
from unified_trainer.distributed.gathering import GatherArrays, broadcast, gather_bytes, gather_number
from unified_trainer.distributed.peers import Peers
from unified_trainer.utils.errors import InputError

RENDEZVOUS = "UNIFIED_TRAINER_RENDEZVOUS"
"""The environment variable that names the folder which `launch` gives its processes."""

TIMEOUT_SECONDS = 1800
"""The time to wait for a process that is alive but busy, as while it saves or prepares data."""

_VARIABLES = (("RANK", "WORLD_SIZE", "LOCAL_RANK"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"))
"""The environment variables of torchrun, accelerate and `launch`, and those of `srun`."""


@dataclass(frozen=True)
class RankInfo:
    """The rank of this process, as it is known before the processes connect."""

    rank: int = 0
    processes: int = 1
    local_rank: int = 0
    """The rank among the processes on this machine."""

    def assignment(self, devices: int, *, one_device_each: bool, shard_size: int) -> DeviceAssignment:
        """Divide the devices among the processes. With `one_device_each`, a process can drive only one."""
        if devices % self.processes or (one_device_each and devices != self.processes):
            raise InputError(
                f"`parallel.devices` is {devices}, but the launcher has started {self.processes} processes. "
                f"Set it to {self.processes}{'' if one_device_each else ', or a multiple'}."
            )
        local = devices // self.processes
        return DeviceAssignment(devices, self.rank * local, local, shard_size)

    def local_gpus(self, count: int, environment: Mapping[str, str] = os.environ) -> range:
        """Return this process's GPUs among the visible ones. Slurm's `--gpus-per-task` hides all others."""
        visible = environment.get("CUDA_VISIBLE_DEVICES", "")
        is_task = "SLURM_LOCALID" in environment and "LOCAL_RANK" not in environment
        first = 0 if is_task and visible and visible.count(",") + 1 == count else self.local_rank * count
        return range(first, first + count)


@dataclass(frozen=True)
class World:
    """The connected processes. Each must make the same calls in the same order."""

    rank_info: RankInfo = RankInfo()
    gather: Callable[[int], list[int]] = lambda number: [number]
    """An all-gather of one 32-bit integer from each process, by rank."""
    shutdown: Callable[[], None] = lambda: None
    """Disconnects the processes. Call it only on success: after a failure, the others may never answer."""
    address: str = LOOPBACK
    """The address at which the other processes reach this one."""
    peers: Peers = field(default_factory=Peers)
    gather_arrays: GatherArrays = lambda words: words[None]

    @classmethod
    def over(
        cls,
        gather: GatherArrays,
        rank_info: RankInfo,
        address: str,
        shutdown: Callable[[], None] = lambda: None,
    ) -> "World":
        """Return the world that a backend's collective connects."""
        return cls(rank_info, partial(gather_number, gather), shutdown, address, gather_arrays=gather)

    @contextmanager
    def with_peers(self) -> Iterator["World"]:
        """Yield this world with its `peers` connected. Until its `shutdown`, the loss of a rank ends all."""
        if self.rank_info.processes == 1:
            yield self
            return
        with Peers(connect(self.rank_info.rank, self.address, self.gather_arrays)) as peers:

            def shutdown() -> None:
                peers.close()
                self.shutdown()

            yield replace(self, peers=peers, shutdown=shutdown)

    def broadcast(self, value: Any) -> Any:
        """Return rank 0's value, which is a short piece of JSON."""
        return json.loads(broadcast(json.dumps(value).encode(), self.gather_arrays))

    def gather_values(self, value: Any) -> list[Any]:
        """Return each rank's piece of JSON. It may be megabytes long, and travels compressed."""
        if self.rank_info.processes == 1:
            return [value]
        contents = gather_bytes(zlib.compress(json.dumps(value).encode(), level=1), self.gather_arrays)
        return [json.loads(zlib.decompress(content)) for content in contents]

    @property
    def is_main(self) -> bool:
        return self.rank_info.rank == 0

    def any(self, flag: bool) -> bool:
        return any(self.gather(int(flag)))

    def check_shared_folder(self, folder: Path) -> None:
        """Refuse a run in which this rank does not see a folder that rank 0 has made."""
        if not folder.is_dir():
            raise InputError(
                f"Rank {self.rank_info.rank} does not see {folder}. Put `output_dir` on a shared disk."
            )


SINGLE_PROCESS = World()


def launched_rank(environment: Mapping[str, str] = os.environ) -> RankInfo | None:
    """Return the rank that a launcher gave this process, or None if none has started several."""
    for rank, size, local in _VARIABLES:
        if environment.get(size, "1") != "1" and rank in environment:
            try:
                return RankInfo(*(int(environment.get(name, 0)) for name in (rank, size, local)))
            except ValueError:
                message = f"{rank}, {size} and {local} should be whole numbers. Correct them."
                raise InputError(message) from None
    if "MLX_RANK" in environment and (hosts := ring_addresses(environment)):
        return RankInfo(int(environment["MLX_RANK"]), len(hosts))
    return None


def ring_addresses(environment: Mapping[str, str] = os.environ) -> list[str]:
    """Return the address of each rank in the ring that `mlx.launch` has described, if it has."""
    text = Path(environment["MLX_HOSTFILE"]).read_text() if "MLX_HOSTFILE" in environment else ""
    return [addresses[0].rpartition(":")[0] for addresses in json.loads(text.strip() or "[]")]


def rendezvous_address(environment: Mapping[str, str] = os.environ) -> tuple[str, int]:
    """Return rank 0's host and port. Under Slurm, they follow from the job unless they are set."""
    nodes = environment.get("SLURM_STEP_NODELIST", "")  # As in `gpu[03-06,09],big1`
    host = environment.get("MASTER_ADDR") or re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).partition(",")[0]
    job = environment.get("SLURM_JOB_ID", "")
    port = environment.get("MASTER_PORT") or (str(20000 + int(job) % 10000) if job.isdigit() else "")
    if not (host and port.isdigit()):
        raise InputError("The processes have no place to meet. Set MASTER_ADDR and MASTER_PORT to rank 0's.")
    return host, int(port)


@contextmanager
def batch_scheduling() -> Iterator[None]:
    """Keep the threads that start within this block from pushing others off a core when they wake.

    Gloo's would, and would then spin on a lock that the other holds, which halves the speed of a busy CPU.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    with suppress(OSError):  # A sandbox may forbid it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))

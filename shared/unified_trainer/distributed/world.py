"""The processes of a run, as their launcher describes them."""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.utils.errors import InputError

RENDEZVOUS = "UNIFIED_TRAINER_RENDEZVOUS"
"""A folder that our own launcher gives its processes."""

TIMEOUT_SECONDS = 1800
"""How long a process waits for one that is alive but silent, as while it saves or prepares data."""

_VARIABLES = (("RANK", "WORLD_SIZE", "LOCAL_RANK"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"))
"""Of torchrun, accelerate and our own launcher, and of `srun`."""


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    processes: int = 1
    local_rank: int = 0
    """Among those on this machine."""

    def assignment(self, devices: int, *, one_each: bool, shards: bool) -> DeviceAssignment:
        """`one_each` says whether the backend needs a process for each device."""
        if devices % self.processes or (one_each and devices != self.processes):
            raise InputError(
                f"`parallel.devices` is {devices}, but the launcher has started {self.processes} processes. "
                f"Set it to {self.processes}{'' if one_each else ', or a multiple'}."
            )
        return DeviceAssignment(devices, self.rank * (own := devices // self.processes), own, shards)

    def gpus(self, count: int, environment: Mapping[str, str] = os.environ) -> range:
        """Its own among the visible ones. With `--gpus-per-task`, Slurm shows a task no others."""
        visible = environment.get("CUDA_VISIBLE_DEVICES", "")
        is_task = "SLURM_LOCALID" in environment and "LOCAL_RANK" not in environment
        first = 0 if is_task and visible and visible.count(",") + 1 == count else self.local_rank * count
        return range(first, first + count)


@dataclass(frozen=True)
class World:
    """The processes, once they have met. Each must make the same calls in the same order."""

    rank_info: RankInfo = RankInfo()
    gather: Callable[[int], list[int]] = lambda number: [number]
    """A number of 32 bits from each process, by rank."""
    leave: Callable[[], None] = lambda: None
    """For a run that has ended well. After a failure, the others may never answer."""

    @property
    def is_main(self) -> bool:
        return self.rank_info.rank == 0

    def any(self, flag: bool) -> bool:
        return any(self.gather(int(flag)))

    def check_sees(self, folder: Path) -> None:
        """One that rank 0 has made."""
        if not folder.is_dir():
            raise InputError(
                f"Rank {self.rank_info.rank} does not see {folder}. Put `output_dir` on a shared disk."
            )


def launched_rank(environment: Mapping[str, str] = os.environ) -> RankInfo | None:
    """None unless a launcher has started several processes."""
    for rank, size, local in _VARIABLES:
        if environment.get(size, "1") != "1" and rank in environment:
            try:
                return RankInfo(
                    int(environment[rank]), int(environment[size]), int(environment.get(local, 0))
                )
            except ValueError:
                raise InputError(
                    f"{rank}, {size} and {local} should be whole numbers. Correct them."
                ) from None
    if "MLX_RANK" in environment and "MLX_HOSTFILE" in environment:
        return RankInfo(
            int(environment["MLX_RANK"]), len(json.loads(Path(environment["MLX_HOSTFILE"]).read_text()))
        )
    return None


def rendezvous_address(environment: Mapping[str, str] = os.environ) -> tuple[str, int]:
    """Rank 0's host, and a port. Under Slurm, they follow from the job unless they are set."""
    # As in `gpu[03-06,09],big1`
    first = re.sub(r"\[(\d+)[^]]*]", r"\1", environment.get("SLURM_STEP_NODELIST", "")).partition(",")[0]
    host = environment.get("MASTER_ADDR") or first
    job = environment.get("SLURM_JOB_ID", "")
    port = environment.get("MASTER_PORT") or (job.isdigit() and str(20000 + int(job) % 10000))
    if not (host and port and port.isdigit()):
        raise InputError("The processes have no place to meet. Set MASTER_ADDR and MASTER_PORT to rank 0's.")
    return host, int(port)

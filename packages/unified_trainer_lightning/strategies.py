"""Lightning's strategies, for processes that have been started and are connected already."""

from typing import Any

from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer_torch.driver import DDP_OPTIONS


class _ExternalEnvironment(LightningEnvironment):
    """A cluster in which each process is a one-device machine. If it found Slurm, Lightning would requeue."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self._rank = rank

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self._rank

    def teardown(self) -> None:
        """Do nothing. The inherited method removes WORLD_SIZE from the environment."""


def trainer_arguments(assignment: DeviceAssignment) -> dict[str, Any]:
    """Return the arguments that tell a `lightning.Trainer` about the run's devices."""
    strategy: Any = "auto"
    if assignment.sharded:
        strategy = ModelParallelStrategy(data_parallel_size=assignment.devices, tensor_parallel_size=1)
    elif assignment.devices > 1:
        strategy = DDPStrategy(**DDP_OPTIONS)
    environment = _ExternalEnvironment(assignment.first)
    return {"strategy": strategy, "num_nodes": assignment.devices, "plugins": [environment]}

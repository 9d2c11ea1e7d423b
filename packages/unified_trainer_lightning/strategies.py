"""Lightning's strategies, for processes that have been started and have met already."""

from typing import Any

from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer_torch.driver import DDP_OPTIONS


class _Met(LightningEnvironment):
    """Each process counts as a machine with one device. Left to find Slurm, Lightning would requeue jobs."""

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
        """The inherited one removes WORLD_SIZE from the environment."""


def placement(assignment: DeviceAssignment) -> dict[str, Any]:
    """Arguments of `lightning.Trainer`."""
    strategy: Any = "auto"
    if assignment.sharded:
        strategy = ModelParallelStrategy(data_parallel_size=assignment.devices, tensor_parallel_size=1)
    elif assignment.devices > 1:
        strategy = DDPStrategy(**DDP_OPTIONS)
    return {"strategy": strategy, "num_nodes": assignment.devices, "plugins": [_Met(assignment.first)]}

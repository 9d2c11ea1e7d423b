"""The arguments of one call of `fit`, once they are resolved."""

from dataclasses import dataclass

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.fit.folder import FitFolder
from unified_trainer.fit.hooks import Hooks
from unified_trainer.fit.learner import Learner
from unified_trainer.fit.monitor import Monitor
from unified_trainer.fit.options import FitOptions
from unified_trainer.fit.policy import ArtifactPolicy
from unified_trainer.fit.stepping import FitEngine


@dataclass(frozen=True)
class FitCall:
    learner: Learner
    engine: FitEngine
    hooks: Hooks
    options: FitOptions
    policy: ArtifactPolicy
    monitor: Monitor
    folder: FitFolder | None
    source: Checkpoint | None
    """The checkpoint to go on from, whose settings are in `options` already."""

    @property
    def first_epoch(self) -> int:
        return self.source.manifest.data.position.epoch if self.source else 0

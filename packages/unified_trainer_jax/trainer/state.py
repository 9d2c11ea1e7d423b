"""The read-only properties of a `Trainer`. Reading a value that lies on the device waits for it."""

from typing import Any

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.engine.update_rule import Counters
from unified_trainer.fit.locations import TrainerFolder
from unified_trainer.loggers.tables import Records
from unified_trainer_jax.trainer.config import TrainingConfig, update_rule
from unified_trainer_jax.trainer.history import HistoryRecorder


class TrainerState:
    _config: TrainingConfig
    _recorder: HistoryRecorder
    _folder: TrainerFolder | None
    _resumed: Checkpoint | None = None
    _has_trained = False

    @property
    def global_step(self) -> int:
        return self._recorder.state.step

    @property
    def micro_step(self) -> int:
        """The number of batches so far."""
        return self._recorder.logs.micro_step

    @property
    def skipped_updates(self) -> int:
        return self.global_step - self._counters().updates

    @property
    def loss_scale(self) -> float:
        return self._counters().loss_scale

    @property
    def last_grad_norm(self) -> float | None:
        return self._recorder.read().last.get("grad_norm")

    @property
    def last_update_skipped(self) -> bool:
        return self._recorder.read().last.get("skipped_update", False)

    @property
    def log_history(self) -> list[dict[str, Any]]:
        return Records(self._recorder.catch_up().history)

    @property
    def best_metric(self) -> float | None:
        best = self._recorder.state.best
        return best.value if best else None

    @property
    def best_model_checkpoint(self) -> str | None:
        """The path of the best step's checkpoint, or None if that step has not been saved."""
        best, resumed = self._recorder.state.best, self._resumed
        if best is None or best.step is None:
            return None
        if resumed and best.step == resumed.manifest.step:
            return str(resumed.path)
        folders = [self._folder]
        if resumed and best.step < resumed.manifest.step:
            folders.insert(0, TrainerFolder(resumed.path.parent))
        holding = (folder for folder in folders if folder and best.step in folder.saved_steps())
        return next((str(folder.checkpoint_path(best.step)) for folder in holding), None)

    @property
    def saved_checkpoints(self) -> list[str]:
        """The checkpoints that `output_dir` holds, oldest first."""
        folder = self._folder
        return [str(folder.checkpoint_path(step)) for step in folder.saved_steps()] if folder else []

    def _counters(self) -> Counters:
        if not self._has_trained:
            return update_rule(self._config).initial_counters()
        return self._recorder.engine.read_counters()

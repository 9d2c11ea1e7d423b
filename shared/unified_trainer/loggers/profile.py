"""Runs a framework's profiler around the steps of `training.profile`, on rank 0."""

import logging
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from unified_trainer.config.schema import RunConfig
from unified_trainer.plugins.backends import Backend
from unified_trainer.utils.errors import InputError

log = logging.getLogger(__name__)


class Profile:
    """Starts and stops the backend's profiler as the steps go by."""

    def __init__(self, config: RunConfig, backend: Backend, steps: range, last_step: int) -> None:
        """Check the setting. `steps` are those that this process is going to run."""
        first, last = config.training.profile or (0, -1)
        if first > last_step:
            raise InputError(
                f"`training.profile` starts at step {first}, but the run ends at {last_step}. Lower it."
            )
        self._steps = range(max(first, steps.start), min(last + 1, steps.stop))
        self._folder = Path(config.output_dir, "profile", f"steps-{self._steps.start}-{self._steps.stop - 1}")
        self._running = ExitStack()
        self._profiler: AbstractContextManager[object] | None = None
        if self._steps:
            self._profiler = backend.load().profiler(self._folder)
        elif config.training.profile:
            log.info("The steps of `training.profile` are not among those that run now.")

    def toggles_after(self, step: int) -> bool:
        return bool(self._steps) and step + 1 in (self._steps.start, self._steps.stop)

    def toggle(self, step: int) -> None:
        """Start or stop the profiler after a step, which the device must have finished."""
        if self._profiler and step + 1 == self._steps.start:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._running.callback(log.info, "The profile is in %s.", self._folder)
            self._running.enter_context(self._profiler)
        else:
            self.close()

    def close(self) -> None:
        self._running.close()

"""Drives the core's loop from inside `lightning.Trainer.fit`.

One of its batches is one entire step, under manual optimization: Lightning's own accumulation would average
the micro-batches' means, which misweights uneven ones. Autocast and the loss scale stay with the engine,
so that they follow the same rule as on every other backend, also for fp16 on a CPU.
"""

import itertools
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.engine.protocol import DrivenLoop, Step, StepResult
from unified_trainer.utils.console import log_level
from unified_trainer.utils.errors import add_context
from unified_trainer_torch.driver import DDP_OPTIONS, Driver
from unified_trainer_torch.engine import TorchEngine

_END_EPOCH = -1


class _Module(LightningModule):
    """Takes each step from the loop as it begins. The loader, which Lightning reads ahead, only counts."""

    _step: Step

    def __init__(self, engine: TorchEngine, loop: DrivenLoop) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.loss_module = engine.loss_module
        self._engine, self._loop = engine, loop
        self._steps = loop.steps()

    def configure_model(self) -> None:
        """Do nothing: the engine has sharded the model already. `ModelParallelStrategy` needs this hook."""

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self._engine.optimizer

    def on_train_batch_start(self, batch: int, batch_idx: int) -> int | None:
        if (step := next(self._steps, None)) is None:
            return _END_EPOCH
        self._step = step
        return None

    def training_step(self, batch: int) -> dict[str, Any]:
        step = self._step
        optimizer: Any = self.optimizers()
        no_sync = getattr(self.trainer.strategy, "block_backward_sync", nullcontext)
        try:
            driver = Driver(self.loss_module, self.manual_backward, optimizer.step, no_sync)
            return self._engine.step_with(step, driver)._asdict()
        except Exception as error:
            add_context(error, step.batch.origin)
            raise

    def on_train_batch_end(self, outputs: Any, batch: int, batch_idx: int) -> None:
        self._loop.after_step(self._step, StepResult(**outputs))
        self.trainer.should_stop = self._loop.done


class _KeepInterrupts(Callback):
    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, KeyboardInterrupt):
            raise exception  # Lightning would turn it into `sys.exit(1)`.


def fit(engine: TorchEngine, loop: DrivenLoop) -> None:
    with quiet_lightning():
        trainer = Trainer(
            accelerator=engine.device.type,
            devices=[engine.device.index] if engine.device.type == "cuda" else 1,
            **_device_arguments(engine.assignment),
            callbacks=[_KeepInterrupts()],
            max_epochs=1,
            barebones=True,  # Logging, saving and the progress bar are the core's.
        )
        # Its teardown would move the state to the CPU, and the last save is still to come.
        vars(trainer.strategy)["teardown"] = lambda: None
        # Its handler of SIGTERM would end this process before the others have agreed.
        vars(trainer._signal_connector)["register_signal_handlers"] = lambda: None
        trainer.fit(_Module(engine, loop), itertools.count())


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's notes on settings that a config cannot reach."""
    with (
        log_level("lightning.pytorch", logging.WARNING),
        log_level("lightning.fabric", logging.WARNING),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", ".*LeafSpec.*is deprecated")  # Lightning's own use of torch
        warnings.filterwarnings("ignore", "You passed (in a `val_dataloader`|.*precision='16-mixed')")
        yield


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


def _device_arguments(assignment: DeviceAssignment) -> dict[str, Any]:
    """Return the arguments that tell a `lightning.Trainer` about the run's devices."""
    strategy: Any = "auto"
    if assignment.sharded:
        strategy = ModelParallelStrategy(data_parallel_size=assignment.devices, tensor_parallel_size=1)
    elif assignment.devices > 1:
        strategy = DDPStrategy(**DDP_OPTIONS)
    environment = _ExternalEnvironment(assignment.first)
    return {"strategy": strategy, "num_nodes": assignment.devices, "plugins": [environment]}

"""Finds the backends through entry points, without importing a framework until one is used."""

import importlib
import logging
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol, cast

from unified_trainer.config.schema import Precision, RunConfig
from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.distributed.world import RankInfo, World
from unified_trainer.engine.custom_model import CustomModel
from unified_trainer.engine.device import DeviceInfo
from unified_trainer.engine.footprint import Footprint
from unified_trainer.engine.protocol import Engine, LanguageEngine
from unified_trainer.engine.recipe import Recipe
from unified_trainer.kernels.wkv7_reference import Wkv7Path
from unified_trainer.models import AnyModelConfig, ModelConfig, TransformersConfig
from unified_trainer.models.parameter import Parameter
from unified_trainer.utils.errors import InputError, install_command, suggest
from unified_trainer.utils.hardware import Accelerator, find_accelerator
from unified_trainer.utils.installation import entry_points

log = logging.getLogger(__name__)


class BackendModule(Protocol):
    """The functions through which the core uses a backend."""

    def build_engine(self, model: ModelConfig, recipe: Recipe) -> LanguageEngine:
        """Build an engine for a built-in model. The core writes its weights next."""

    def build_custom(self, custom_model: CustomModel) -> Engine:
        """Build an engine for a user's model, with the initial weights that their code gives it."""

    def init_distributed(self, rank_info: RankInfo, assignment: DeviceAssignment) -> World:
        """Connect to the other processes, and select this one's devices. No engine has been built yet."""

    def profiler(self, folder: Path) -> AbstractContextManager[object]:
        """Return a context that records while it is entered, and then writes into the folder."""

    def device_info(self) -> DeviceInfo:
        """Return the device on which an engine would be built now."""

    def footprint(self, device: DeviceInfo, config: RunConfig) -> Footprint:
        """Return what a run holds in memory on this device besides its state, for the estimate."""

    def peak_memory(self) -> int | None:
        """Return the most bytes that were in use on an accelerator so far, or None for a CPU."""

    def describe(self) -> dict[str, str]:
        """Return versions, the `device` and the kernels in use, for the log, the manifest and `doctor`."""

    def describe_kernels(self) -> dict[str, str]:
        """Return further facts for `doctor` alone, since finding them out may compile kernels."""

    def only_cpu(self) -> AbstractContextManager[object]:
        """Return a context in which it computes on the CPU. It is for the whole of a new process."""

    def reset(self) -> None:
        """Start the peak of memory and the compiler anew, where that can be, for `doctor --check`."""

    def wkv7_paths(self, precision: Precision) -> dict[str, Wkv7Path | str]:
        """Return each way in which this device computes WKV7 in a precision, or why that way cannot run."""


class TransformersBackendModule(BackendModule, Protocol):
    """A backend that also runs `model.type: transformers`."""

    def build_transformers(
        self, model: TransformersConfig, saved: Any, recipe_for: Callable[[Iterable[Parameter]], Recipe], /
    ) -> LanguageEngine:
        """Build an engine from a `SavedModel`. `recipe_for` makes the recipe for the trained parameters."""


@dataclass(frozen=True)
class Backend:
    """The entry that a package registers under `unified_trainer.backends`. It imports no framework."""

    name: str
    module: str
    """The name of the `BackendModule`."""
    requires: tuple[str, ...]
    """The top-level modules that the extra of the same name installs."""
    preference: Callable[[], int]
    """The backend's priority. `backend: auto` takes the highest among those that can use the accelerator."""
    obstacle: Callable[[Accelerator], str | None] = lambda accelerator: None
    """Why the framework, as it is installed, cannot use an accelerator, with the fix. None if it can."""
    extra_for: Callable[[Accelerator], str | None] = lambda accelerator: None
    """The extra that installs it for an accelerator, if that is not the one of its own name."""
    code_fallback: str | None = None
    """The backend whose `model.custom` code it runs if it has none of its own."""
    formats: tuple[str, ...] = ("safetensors",)
    """The values of `checkpoint.format` that it writes."""
    loss_extras: tuple[str, ...] = ()
    """The arguments that a user's loss may ask for by name, besides the model and the batch."""
    runs_transformers: bool = False
    """True if its module is a `TransformersBackendModule`."""
    process_per_device: bool = True
    sharded_optimizers: tuple[str, ...] = ()
    """The optimizers with which it can do `parallel.strategy: fsdp`."""

    def check_can_train(self, config: RunConfig) -> None:
        if config.checkpoint.format not in self.formats:
            raise InputError(
                f"`checkpoint.format` is {config.checkpoint.format}, which {self.name} does not write. "
                "Set it to safetensors; the run's earlier checkpoints are still read."
            )
        if config.parallel.shards and not self.sharded_optimizers:
            raise InputError(
                f"`parallel.strategy` is fsdp, which {self.name} lacks. Set it to data, or use one device."
            )
        if config.parallel.shards and config.optimizer.name not in self.sharded_optimizers:
            raise InputError(
                f"`optimizer.name` is {config.optimizer.name}, which {self.name} cannot shard. Set "
                "`parallel.strategy` to data, or choose jax."
            )

    def missing(self) -> list[str]:
        return [module for module in self.requires if find_spec(module) is None]

    def extra(self) -> str:
        """Return the extra that installs it for this machine."""
        accelerator = find_accelerator()
        return (accelerator and self.extra_for(accelerator)) or self.name

    def known_obstacle(self) -> str | None:
        """Say why it cannot use this machine's accelerator, if that shows without loading the framework."""
        accelerator = find_accelerator()
        if accelerator and (reason := accelerator.obstacle or self.obstacle(accelerator)):
            return f"{self.name} does not use this machine's {accelerator.kind}: {reason}."
        return None

    def unused_accelerator(self) -> str | None:
        """Say why it computes on the CPU beside an accelerator, with the fix. None if it does not."""
        accelerator = find_accelerator()
        if accelerator is None or self.load().device_info().kind != "cpu":
            return None
        hint = " See whether `nvidia-smi` lists it, and CUDA_VISIBLE_DEVICES." if accelerator.cuda else ""
        unexplained = f"{self.name} does not find this machine's {accelerator.kind}.{hint}"
        return self.known_obstacle() or unexplained

    def load(self) -> BackendModule:
        try:
            return cast(BackendModule, importlib.import_module(self.module))
        except ImportError as error:
            raise InputError(
                f"The backend `{self.name}` is installed but does not load: {error}. "
                f"Repair it with {install_command(self.extra())}."
            ) from error

    def load_for_transformers(self) -> TransformersBackendModule:
        return cast(TransformersBackendModule, self.load())


def all_backends() -> dict[str, Backend]:
    return {name: point.load() for name, point in entry_points("unified_trainer.backends").items()}


def installed_backends() -> list[Backend]:
    """Return the backends that can run here, the preferred one first."""
    usable = [backend for backend in all_backends().values() if not backend.missing()]
    return sorted(usable, key=lambda backend: (bool(backend.known_obstacle()), -backend.preference()))


def find_backend(name: str) -> Backend:
    backends = all_backends()
    if name not in backends:
        raise InputError(f"`backend` is {name!r}, which is no backend. {suggest(name, ['auto', *backends])}")
    if missing := backends[name].missing():
        others = ", ".join(backend.name for backend in installed_backends())
        alternative = f", or choose from: {others}" if others else ""
        raise InputError(
            f"The backend `{name}` is not installed (missing: {', '.join(missing)}). "
            f"Run {install_command(backends[name].extra())}{alternative}."
        )
    return backends[name]


def backends_for(model: AnyModelConfig | None) -> list[Backend]:
    """Return the installed backends that can run a model, the preferred one first."""
    installed = installed_backends()
    if model and model.type == "transformers":
        return [backend for backend in installed if backend.runs_transformers] or [find_backend("torch")]
    if model is None or model.type != "custom":
        return installed
    usable = [backend for backend in installed if model.custom.find(backend.name, backend.code_fallback)]
    if not usable:
        raise InputError(
            f"`model.custom` has code for {', '.join(model.custom.backends)}, but none of these is "
            f"installed. Run {install_command(model.custom.backends[0])}."
        )
    return usable


def check_supports(backend: Backend, model: AnyModelConfig | None) -> Backend:
    if model and model.type == "transformers" and not backend.runs_transformers:
        raise InputError(
            f"`backend` is {backend.name}, but `model.type: transformers` is torch code. Choose torch or "
            "lightning."
        )
    return backend


def choose_backend(name: str, previous: str | None = None, model: AnyModelConfig | None = None) -> Backend:
    """Return the named backend. `auto` keeps `previous`, the run's backend, and else picks the best."""
    if name != "auto":
        return check_supports(find_backend(name), model)
    installed = {backend.name: backend for backend in backends_for(model)}
    if previous in installed:
        return installed[previous]
    if not installed:
        fix = install_command(all_backends()["jax"].extra())
        raise InputError(f"No backend is installed. Run {fix}, or likewise torch, lightning or mlx.")
    best = next(iter(installed.values()))
    present = [backend.name for backend in installed_backends()]
    lack = "cannot run this model" if previous in present else "is not installed"
    reason = f"The run's own backend, {previous}, {lack}. " if previous else ""
    among = "installed" if len(installed) == len(present) else "able to run this model"
    log.info("%sChose the backend %s (%s: %s).", reason, best.name, among, ", ".join(installed))
    return best

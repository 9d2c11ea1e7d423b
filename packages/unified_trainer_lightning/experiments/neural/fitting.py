"""Fits a neural model, and opens a fitted one."""

import os
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.profilers import AdvancedProfiler, PyTorchProfiler, SimpleProfiler
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.multiprocessing import ProcessExitedException

from unified_trainer.checkpoint.locate import open_checkpoint
from unified_trainer.utils.errors import InputError, Interrupted
from unified_trainer.utils.signals import Stopped, stop_signals
from unified_trainer_lightning.experiments import log, registry
from unified_trainer_lightning.experiments.enums import Accelerators, RunModes
from unified_trainer_lightning.experiments.fingerprint import Fingerprints
from unified_trainer_lightning.experiments.neural import modules
from unified_trainer_lightning.experiments.neural.driver import SIGNAL, LoopCallback
from unified_trainer_lightning.experiments.neural.loading import Batches, Fold
from unified_trainer_lightning.experiments.neural.mlp import Mlp
from unified_trainer_lightning.experiments.neural.saving import OURS, read_state
from unified_trainer_lightning.experiments.predictions import Scores
from unified_trainer_lightning.experiments.search import Trial
from unified_trainer_lightning.experiments.sections import ModelDL, TrainerDL
from unified_trainer_lightning.experiments.trial import FitInputs, FitResult, Predictor, Subset, TargetScale
from unified_trainer_lightning.fit import quiet_lightning
from unified_trainer_torch.device import best_device, restoring_fp32_settings

_PROFILERS = {"simple": SimpleProfiler, "advanced": AdvancedProfiler, "pytorch": PyTorchProfiler}
_WORTH_THREADS = 1 << 22
"""The multiplications of a batch below which threads only wait for each other, long on a busy machine."""


def check(trial: Trial, classes: int, datamodule: str | None) -> list[str]:
    """Refuse what cannot work, and return any warnings."""
    model, config = _configs(trial)
    warnings = []
    cls = modules.find_module(model.type)
    modules.check_methods(cls, modules.find_datamodule(datamodule))
    modules.check_settings(cls, model)
    if not modules.takes(cls, "learning_rate"):
        config.refuse_unused(["learning_rate"], f"a parameter `learning_rate` of `{cls.__name__}`")
    if classes and model.use_class_weighted_loss and not _weighs_classes(cls):
        warnings.append("takes neither `loss` nor `class_weights`, so its classes are not weighted")
    if config.precision == "bf16-true" and not (classes or _standardises(cls, datamodule)):
        warnings.append("sees its targets rounded to two or three digits in bf16-true. Prefer bf16-mixed")
    with _restoring_globals():
        trainer = _build_trainer(config)
    if config.precision == "16-mixed" and trainer.precision != "16-mixed":
        warnings.append("trains in bf16-mixed, as Lightning has no 16-mixed on a CPU")
    return warnings


def user_code(trial: Trial, datamodule: str | None) -> list[Any]:
    return [modules.find_module(trial.model.type), modules.find_datamodule(datamodule)]


def output_kinds(trial: Trial, classes: int) -> list[str]:
    return ["probabilities"]


def fit(inputs: FitInputs) -> FitResult:
    model, config = _configs(inputs.trial)
    cls, data_class = modules.find_module(model.type), modules.find_datamodule(inputs.datamodule)
    size = model.batch_size or min(1024, max(32, len(inputs.train) // 64))
    train, val, scale = inputs.train, inputs.val, TargetScale()
    if not inputs.classes and _standardises(cls, inputs.datamodule):
        scale = TargetScale.fit(train.y)
        train, val = scale.standardise(train), scale.standardise(val)
    record: dict[str, Any] = {
        "module": [model.type, registry.class_reference(cls)],
        "datamodule": [inputs.datamodule, registry.class_reference(data_class)],
        "arguments": modules.module_arguments(model, config, train, inputs.classes),
        "target": scale,
        "batch_size": size,
    }
    weights = record["arguments"]["offered"]["class_weights"] if _weighs_classes(cls) else None
    batches = Batches(train, config, size, weights)
    loop = LoopCallback(inputs, model, config, batches, scale)
    if not loop.is_finished():
        with _restoring_globals():
            seed_everything(config.seed, workers=True, verbose=False)
            module = modules.build_module(cls, record["arguments"])
            workers = 0 if config.run_mode == RunModes.DEBUG else config.num_workers
            data = data_class(Fold(train, val, val.take(slice(0)), size, workers, batches))
            if cls is Mlp and size * sum(weight.numel() for weight in module.parameters()) < _WORTH_THREADS:
                torch.set_num_threads(1)
            _fit(inputs, module, data, loop)
    last = read_state(open_checkpoint(inputs.folder))[OURS]["last"]
    stored = record | {"trainer": config.to_dict()}
    predictor = load(inputs.folder, stored, inputs.classes, trust_code=True, limit=loop.batch_limit)
    metrics = {name: value for name, value in last.items() if "/val_" in name}
    return FitResult(predictor, metrics, record | {"epochs": last["epoch"]})


def load(
    folder: Path, record: Mapping[str, Any], classes: int, *, trust_code: bool, limit: int | None = None
) -> Predictor:
    """Return the predictor of a fitted model. It computes in fp32, in one process."""
    name = _trusted_name(folder, record["module"], ["mlp", *registry.MODELS], trust_code)
    data_name = _trusted_name(folder, record["datamodule"], [None, *registry.DATAMODULES], trust_code)
    cls, data_class = modules.find_module(name), modules.find_datamodule(data_name)
    code = Fingerprints()
    if record.get("code") and record["code"] != [code.digest(cls), code.digest(data_class)]:
        problem = f"The code of `{cls.__name__}` has changed since {folder} was trained"
        fix = "Restore the code, or train anew."
        log.warning("%s, so its scores may differ from the experiment's. %s", problem, fix)
    module = modules.build_module(cls, record["arguments"])
    state = read_state(open_checkpoint(folder))
    module.configure_model()
    module.on_load_checkpoint(state)
    try:
        module.load_state_dict(state["state_dict"])
    except RuntimeError as error:
        raise InputError(
            f"{folder} does not fit `{name}` as it is now: {error} Build its layers in the constructor or in "
            "`configure_model`. If the class has changed, restore it, or train anew."
        ) from None
    on_cpu = record["trainer"]["accelerator"] in (Accelerators.CPU, Accelerators.TPU)
    module.to(torch.device("cpu") if on_cpu else best_device())

    @code.running()
    def predictor(subset: Subset) -> Scores:
        empty, size = subset.take(slice(0)), record["batch_size"]
        data = data_class(Fold(empty, empty, subset, size, 0, Batches(empty, TrainerDL(), size)))
        if saved := state.get(data_class.__qualname__):
            data.load_state_dict(saved)
        data.prepare_data()
        data.setup("test")
        scores = modules.compute_scores(module, data, data.test_dataloader(), (len(subset), classes), limit)
        if name != "mlp" and modules.looks_squashed(scores):
            log.warning("All logits of `%s` lie in 0 to 1. If it ends in a sigmoid, remove that.", name)
        return Scores.from_outputs(TargetScale(*record.get("target", ())).restore(scores))

    return predictor


def _trusted_name(folder: Path, stored: Sequence[Any], known: Sequence[str | None], trust_code: bool) -> Any:
    """Return a registered name, or else the reference to import if the user trusts the code."""
    name, reference = stored
    if name in known:
        return name
    if not trust_code:
        raise InputError(f"{folder} needs the code {reference}. If you trust it, add `--trust-code`.")
    return reference


def _configs(trial: Trial) -> tuple[ModelDL, TrainerDL]:
    assert isinstance(trial.model, ModelDL) and isinstance(trial.trainer, TrainerDL)
    return trial.model, trial.trainer


def _standardises(cls: type, datamodule: str | None) -> bool:
    """Return whether the batches are ours alone. They hold float32, too coarse for a target like 1e9 ± 10."""
    return cls is Mlp and datamodule is None


def _weighs_classes(cls: type) -> bool:
    return modules.takes(cls, "loss") or modules.takes(cls, "class_weights")


def _fit(inputs: FitInputs, module: LightningModule, data: LightningDataModule, loop: LoopCallback) -> None:
    model, config = _configs(inputs.trial)
    options: dict[str, Any] = {"num_sanity_val_steps": 0}
    if config.run_mode == RunModes.DEBUG:
        options = {"limit_train_batches": 5, "limit_val_batches": 5}
        options |= {"num_sanity_val_steps": 2, "detect_anomaly": True}
    if not (len(inputs.val) and is_overridden("validation_step", module)):
        options["limit_val_batches"] = 0
    if config.run_mode == RunModes.FAST_DEV_RUN:
        options = {"fast_dev_run": True}
    timers = [Timer(timedelta(seconds=model.max_seconds), verbose=False)] if model.max_seconds else []
    trainer = _build_trainer(
        config,
        loop.checkpoint_io,
        callbacks=[*timers, loop],
        max_epochs=loop.epochs,
        accumulate_grad_batches=model.accumulate_grad_batches,
        gradient_clip_val=config.gradient_clip_val,
        profiler=config.profiler and _PROFILERS[config.profiler](inputs.folder, "profile"),
        default_root_dir=inputs.folder,  # For a module's own callbacks
        **options,
    )
    try:
        with _forwarding_signals(trainer):
            trainer.fit(module, datamodule=data, ckpt_path=loop.resume_from)
    except MisconfigurationException as error:
        fix = " Here that is `trainer.gradient_clip_val: null`." if "gradient_clip_val" in str(error) else ""
        raise InputError(f"Lightning cannot train `{model.label}`: {error}{fix}") from None
    if number := int(trainer.callback_metrics.get(SIGNAL, 0)):
        raise Interrupted(number, loop.checkpoint_io.folder.saved_steps()[-1])


def _build_trainer(config: TrainerDL, *plugins: Any, **options: Any) -> Trainer:
    """Return a trainer that leaves logging, saving and signals to the core, even under Slurm."""
    is_tpu = config.accelerator == Accelerators.TPU

    def build(strategy: str) -> Trainer:
        return Trainer(
            accelerator=str(config.accelerator),
            devices=config.devices,
            strategy=strategy,
            precision=str(config.precision),  # type: ignore[arg-type]
            deterministic="warn",  # On CUDA, adaptive pooling and CTC have no deterministic form.
            plugins=list(plugins) if is_tpu else [*plugins, LightningEnvironment()],
            use_distributed_sampler=False,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        )

    try:
        trainer = build("auto")
        # Lightning's usual launcher would run the whole experiment again in each process.
        return build("ddp_spawn") if trainer.num_devices > 1 and not is_tpu else trainer
    except (MisconfigurationException, ValueError, TypeError, ModuleNotFoundError) as error:
        raise InputError(
            f"Lightning cannot use `trainer.accelerator: {config.accelerator}` with `trainer.devices: "
            f"{config.devices}` here: {' '.join(str(error).split())}"
        ) from None


@contextmanager
def _forwarding_signals(trainer: Trainer) -> Iterator[None]:
    """Pass signals on to the processes that Lightning starts, which then save."""
    launcher: Any = trainer.strategy.launcher
    is_needed = trainer.num_devices > 1 and threading.current_thread() is threading.main_thread()
    numbers = stop_signals() if is_needed else []
    received: list[int] = []

    def forward(number: int, _frame: object) -> None:
        received.append(number)
        launcher.kill(number)

    previous = {number: signal.signal(number, forward) for number in numbers}
    try:
        yield
    except ProcessExitedException:
        if received:  # They were still starting, or had saved already.
            raise Stopped(received[0]) from None
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def _restoring_globals() -> Iterator[None]:
    """Put back the settings of torch and the environment, which Lightning changes for good."""
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmarks, threads = torch.backends.cudnn.benchmark, torch.get_num_threads()
    environment = set(os.environ)
    try:
        with quiet_lightning(), restoring_fp32_settings():
            yield
    finally:
        torch.use_deterministic_algorithms(was_deterministic, warn_only=only_warns)
        torch.backends.cudnn.benchmark = benchmarks
        torch.set_num_threads(threads)
        for name in {"PL_GLOBAL_SEED", "PL_SEED_WORKERS", "MASTER_PORT"} - environment:
            os.environ.pop(name, None)

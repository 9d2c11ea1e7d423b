"""`train`: runs a `TrainConfig` through the common loop."""

import dataclasses
import logging
import statistics
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import unified_trainer
from unified_trainer.checkpoint.run_folder import RunFolder
from unified_trainer.config.changes import check_pretrained
from unified_trainer.config.files import parse_config
from unified_trainer.config.schema import RunConfig
from unified_trainer.loggers.files import METRICS, read_rows
from unified_trainer.model_io.loading import open_model
from unified_trainer.model_io.rwkv_file import check_writable
from unified_trainer.models import RWKV7Config
from unified_trainer.utils.errors import InputError
from unified_trainer_torch.device import best_device, only_cpu
from unified_trainer_torch.rwkv.exports import (
    exported_step,
    exported_steps,
    run_beside,
    validate_roundtrip,
    write_export,
)
from unified_trainer_torch.rwkv.train_config import MODEL_FIELDS, OPTIMIZER_FIELDS, TrainConfig, is_unset

log = logging.getLogger("unified_trainer.torch")

_OUR_NAMES = {
    **{f"model.{core}": f"model_cfg.{ours}" for ours, core in MODEL_FIELDS.items()},
    **{f"optimizer.{core}": ours for ours, core in OPTIMIZER_FIELDS.items()},
    **dict.fromkeys(("model.pretrained", "checkpoint.branch_from"), "resume_model_path"),
    "data.train": "dataset_path",
    "data.seq_len": "seq_len",
    "training.batch_size": "batch_size x grad_accum_steps",
    "output_dir": "output_model_path",
}
"""The name in `TrainConfig` of each field that the core's messages may mention."""


@dataclass(frozen=True)
class TrainReport:
    """The results of one call of `train`."""

    device: str
    steps: int
    """The steps that this call ran."""
    total_steps: int
    tokens_per_step: int
    last_loss: float | None
    steps_per_second: float
    tokens_per_second: float
    """The median over the logged stretches, without saving."""
    output_model_path: Path
    run_folder: Path
    coded_bits_per_byte: float | None
    """The coded size of `validate_roundtrip_path`, without the archive's headers."""
    model_bits_per_byte: float | None
    """The trained model's cross-entropy on the same segments."""


def train(config: TrainConfig, *, progress: bool = True) -> TrainReport:
    """Train an RWKV-7 byte model, export it, and check it as a compressor if the config asks.

    Called again after an interruption, it goes on from its last checkpoint. Raises `InputError` before the
    first step, and `RunError` if a write or the round trip fails; the weights then stay on the disk.
    """
    config = dataclasses.replace(config)  # Checks what was assigned since it was made.
    _check_paths_and_device(config)
    out, folder = config.output_model_path, RunFolder(run_beside(config.output_model_path))
    with only_cpu() if config.device == "cpu" else nullcontext():
        device = str(best_device())
        try:
            run, first_step, weights_from = _translate(config)
            before = folder.saved_steps()  # Now without any that was found damaged
            model, last_step = run.model, first_step + config.steps
            assert isinstance(model, RWKV7Config)
            check_writable(out, model, "`output_model_path`")
            if before and before[-1] > last_step:
                raise InputError(
                    f"{folder.path} is at step {before[-1]} already. Set `resume_model_path` to go on, raise "
                    "`steps`, or choose a new `output_model_path`."
                )
            if config.steps:
                weights_from = unified_trainer.train(run, progress=progress).checkpoint
        except InputError as error:
            message = str(error)
            for core, ours in _OUR_NAMES.items():
                message = message.replace(f"`{core}`", f"`{ours}`")
            raise InputError(message) from None
    if weights_from:
        weights = unified_trainer.load_weights(weights_from)
    else:
        weights = {parameter.name: parameter.initial_value(config.seed) for parameter in model.parameters()}
    write_export(out, last_step, model, weights)
    path = config.validate_roundtrip_path
    coded, expected = validate_roundtrip(out, model, weights, path) if path else (None, None)

    first_step, tokens = max([first_step, *before]), run.training.batch_size * config.seq_len
    rows = list(read_rows(folder.path)) if folder.saved_steps() and (folder.path / METRICS).exists() else []
    speed = statistics.median([row["tokens_per_second"] for row in rows if row["step"] > first_step] or [0.0])
    loss = rows[-1]["loss"] if rows else None
    steps = last_step - first_step
    return TrainReport(
        device, steps, last_step, tokens, loss, speed / tokens, speed, out, folder.path, coded, expected
    )


def _check_paths_and_device(config: TrainConfig) -> None:
    for name in ("dataset_path", "resume_model_path", "validate_roundtrip_path"):
        if (path := getattr(config, name)) and not path.is_file():
            problem = "is not a file" if path.exists() else "does not exist"
            raise InputError(f"`{name}`: {path} {problem}. Check the path.")
    if config.device in ("cuda", "gpu") and not torch.cuda.is_available():
        raise InputError(
            f"`device` is {config.device}, but torch finds no CUDA device. Set it to cpu or None."
        )
    out = config.output_model_path
    if out.is_dir() or not out.name:
        raise InputError(f"`output_model_path`: {out} is a folder. Name a .safetensors or .pth file.")
    if out.exists() and out.stat().st_size and not _may_replace(out, config.resume_model_path):
        raise InputError(
            f"`output_model_path`: {out} would be lost, since no run beside it can make it again. Move it, "
            "name it in `resume_model_path` too, or choose another path."
        )


def _may_replace(out: Path, start: Path | None) -> bool:
    step, saved = exported_step(out), RunFolder(run_beside(out)).saved_steps()
    if start and start.samefile(out):
        return step is not None or not exported_steps(out)  # Or else the run beside it is another model's.
    return step is not None and step <= max(saved, default=0)


def _translate(config: TrainConfig) -> tuple[RunConfig, int, Path | None]:
    """Return the core's config, the step that `steps` counts from, and the file with that step's weights."""
    optimizer = {core: getattr(config, ours) for ours, core in OPTIMIZER_FIELDS.items()}
    start, folder = config.resume_model_path, run_beside(config.output_model_path)
    step, pretrained, branch_from = 0, None, None
    with RunFolder(folder).lock() if RunFolder(folder).saved_steps() else nullcontext():
        newest = RunFolder(folder).newest_intact()
    continued = newest.config if newest else None
    is_branch = continued and continued.checkpoint.branch_from
    if start:
        step, parent = exported_step(start) or 0, RunFolder(run_beside(start))
        if step and continued and parent.path.resolve() == folder.resolve():
            pretrained, branch_from = continued.model.pretrained, continued.checkpoint.branch_from
        elif step and (parent.checkpoint_path(step).is_dir() or is_branch):
            branch_from = parent.checkpoint_path(step)
        else:
            step, pretrained = 0, start
    if pretrained == start and start and not continued:
        log.warning("%s has no checkpoint beside it, so the optimizer starts afresh.", start)
    elif start and continued and not step:
        log.warning("%s has started already, so it does not take the weights of %s again.", folder, start)
    values = {
        "backend": "torch",
        "output_dir": folder,
        "seed": config.seed,
        "model": {"type": "rwkv7", "pretrained": pretrained, **_sizes(config, continued)},
        "data": {"train": config.dataset_path, "encoding": "raw", "seq_len": config.seq_len},
        "optimizer": {"schedule": "constant", "warmup_steps": 0, "max_grad_norm": None, **optimizer},
        "training": {
            "max_steps": max(1, step + config.steps),
            "batch_size": config.batch_size * config.grad_accum_steps,
            "micro_batch_size": config.batch_size,
            "precision": "fp32",
        },
        "checkpoint": {"save_total_limit": 2, "branch_from": branch_from},
    }
    run = parse_config(values, "The config")
    if start and run.model.type != "custom":
        fix = "Remove `model_cfg`: the sizes follow from the model."
        if is_unset(config.model_cfg):
            fix = f"Choose a new `output_dir`: {folder} holds the run of another model."
        check_pretrained(open_model(start, hub=False).config, run.model, fix)
    return run, step, start


def _sizes(config: TrainConfig, continued: RunConfig | None) -> dict[str, Any]:
    """Return the model's fields under the core's names. `continued` is the config of a run that goes on."""
    start = config.resume_model_path
    if start is None or not is_unset(config.model_cfg):
        return {core: getattr(config.model_cfg, ours) for ours, core in MODEL_FIELDS.items()}
    model = open_model(start, hub=False).config
    if model.vocab_size != 256:
        raise InputError(
            f"`resume_model_path`: {start} has {model.vocab_size:,} token ids, but this trains on bytes. "
            "Name a byte model, or train it with `unified-trainer train` and its tokenizer."
        )
    # A .pth file cannot hold the epsilons, so the run that it came from is asked first.
    parent = RunFolder(run_beside(start)).newest_manifest() if exported_step(start) else None
    run = continued or (parent.config if parent else None)
    source = run.model if run and run.model.type == "rwkv7" else model
    return {core: getattr(source, core) for core in MODEL_FIELDS.values()}

"""Decides what `training.precision: auto` stands for in a run."""

import logging
from typing import Any

from unified_trainer.config.schema import Precision, RunConfig
from unified_trainer.distributed.world import World
from unified_trainer.engine.device import DeviceInfo
from unified_trainer.models.custom import AUTOCAST_BACKENDS
from unified_trainer.plugins.backends import Backend

log = logging.getLogger(__name__)


def keep_precision(config: RunConfig, continued: RunConfig | None, backend: Backend | None) -> RunConfig:
    """Replace `auto` where no device has a say: in a continued run, and for a user's model.

    `continued` is the stored config of the run that goes on. Only a user's model needs the `backend`.
    """
    if config.training.precision != "auto":
        return config
    is_custom = config.model.type == "custom"
    if continued is None:
        # Autocast would round a user's regression, and CUDA's raises on some losses, such as `BCELoss`.
        return _chosen(config, "fp32", "for a model of your own") if is_custom else config
    own = continued.training.precision
    if is_custom and own != "fp32" and backend and backend.name not in AUTOCAST_BACKENDS:
        log.warning("The run was in %s, but %s has no autocast, so it goes on in fp32.", own, backend.name)
        return _with_training(config, precision="fp32")
    if own == "fp16" and config.training.loss_scale is None:  # fp16 may be valid only with its fixed scale.
        return _with_training(config, precision=own, loss_scale=continued.training.loss_scale)
    return _with_training(config, precision=own)


def choose_precision(config: RunConfig, device: DeviceInfo, world: World) -> RunConfig:
    """Replace `auto` with the fastest precision that is safe on the devices of all processes."""
    if config.training.precision != "auto":
        return config
    assert config.model.type != "custom"
    if world.any(device.kind == "cpu"):
        return _chosen(config, "fp32", "on a CPU")
    if not world.any(not device.has_bf16):
        return _chosen(config, "bf16", "on this accelerator")
    if problem := config.model.fp16_problem:
        return _chosen(config, "fp32", f"on a GPU that has only fp16, {problem}")
    if config.training.loss_scale not in (None, "dynamic") or not config.training.skip_non_finite:
        settings = "`training.loss_scale` and `training.skip_non_finite`"
        return _chosen(config, "fp32", f"on a GPU without bf16, where {settings} allow no dynamic loss scale")
    return _chosen(config, "fp16", "on a GPU without bf16")


def _chosen(config: RunConfig, precision: Precision, reason: str) -> RunConfig:
    log.info("`training.precision` is auto, which is %s %s.", precision, reason)
    return _with_training(config, precision=precision)


def _with_training(config: RunConfig, **fields: Any) -> RunConfig:
    return config.model_copy(update={"training": config.training.model_copy(update=fields)})

"""Checks, before a backend goes on from another's checkpoint, that its model computes the same."""

import logging
import shlex

import numpy as np

from unified_trainer.checkpoint.manifest import Manifest, Probe
from unified_trainer.config.changes import changes_in
from unified_trainer.config.files import command_arguments
from unified_trainer.config.schema import RunConfig
from unified_trainer.distributed.world import World
from unified_trainer.engine.protocol import WEIGHTS, Array
from unified_trainer.engine.recurrent import recurrent_renames
from unified_trainer.engine.user_loss import Call
from unified_trainer.jobs.train.probe import PROJECTIONS, SEEDS, Prober
from unified_trainer.jobs.train.start import Start
from unified_trainer.utils.errors import InputError

log = logging.getLogger(__name__)

LOSS_TOLERANCE, GRADIENT_TOLERANCE = 1e-3, 1e-2
"""The tolerances for a user's model, relative to the loss and to each gradient's norm."""
LOSS_ROUNDING = 1e-5
"""A cross-entropy near zero is the difference of two large numbers, which leaves this much in doubt."""
TOKENS_TOLERANCE, TOKENS_TOLERANCE_IN_HALF = 1e-4, 5e-2
"""The tolerances for a built-in model's loss, in fp32 and in half precision."""
JITTER, JITTER_IN_HALF = 2.0**-20, 2.0**-8
"""A change of each weight, relative to it, that disturbs a model at least as much as rounding does."""
TRIALS, DEVIATIONS = 16, 5
"""The number of trials that measure the noise, and the multiple of that noise that a difference may be."""

_LOSS = "the loss"


class _UncheckedError(Exception):
    """The probe cannot tell. The message says why."""


def parity_command(config: RunConfig) -> str:
    """Return the start of the command that compares backends, with the config's path and overrides."""
    return shlex.join(["unified-trainer", "parity", *command_arguments(config)])


def check_handover(prober: Prober, config: RunConfig, start: Start, world: World, parity: str) -> None:
    """Refuse a model that computes something else than it did on the backend that saved it."""
    if start.source is None or start.last_backend == config.backend or config.model.type == "transformers":
        return
    saved = start.source.manifest
    parity = f"{parity} --backends {saved.backend},{config.backend}"
    difference = None
    try:
        difference = _difference(prober, config, start, saved)
        if difference is None:
            log.info("On the checkpoint's probe, %s computes what %s did.", config.backend, saved.backend)
    except _UncheckedError as reason:
        handover = f"The hand-over from {saved.backend} to {config.backend}"
        log.warning("%s is unchecked, because %s. To compare them, run `%s`.", handover, reason, parity)
    if world.any(difference is not None):
        raise InputError(
            f"The model on {config.backend} does not compute what it did on {saved.backend}, which saved "
            f"{start.source.path}: on that checkpoint's probe, {difference or 'another rank differs'}. "
            f"Nothing was trained. To find the first layer that differs, run `{parity}`. If you have changed "
            "the model or the loss on purpose, set `checkpoint.check_handover=false`."
        )


def _difference(prober: Prober, config: RunConfig, start: Start, saved: Manifest) -> str | None:
    """Describe how the model differs on the checkpoint's probe, or return None if it does not."""
    if not config.checkpoint.check_handover:
        raise _UncheckedError("`checkpoint.check_handover` is false")
    if saved.probe is None:
        raise _UncheckedError("the checkpoint has no probe")
    if config.model.type != "custom":
        difference = _compare_built_in(saved.probe, prober.probe_tokens(saved.probe.size))
    else:
        now, then = start.state.position, saved.data.position
        is_elsewhere = saved.probe.position and (now.epoch, now.row) != (then.epoch, then.row)
        if is_elsewhere or (saved.probe.position is not None) != prober.has_ready_batches:
            raise _UncheckedError("the data does not give the probe's batch again")
        difference = _compare_custom(prober, saved.probe)
    if difference and (changes := _model_changes(config, saved)):
        raise _UncheckedError(f"the config changes the model too: {changes}")
    return difference


def _model_changes(config: RunConfig, saved: Manifest) -> str:
    assert saved.config is not None
    fields = ["model.args", "model.rope_theta", "model.frozen_dtype", "model.rope_scaling"]
    scaling = dict(getattr(config.model, "rope_scaling", None) or {})
    fields += [f"model.rope_scaling.{name}" for name in scaling]
    if saved.config.model.type == "custom":
        code = saved.config.model.custom.find(saved.backend, "torch")
        fields += [f"model.custom.{code}.model", f"model.custom.{code}.loss"]
    return changes_in(saved.config, config, fields)


def _compare_built_in(saved: Probe, here: Probe) -> str | None:
    is_half = saved.half_precision or here.half_precision
    tolerance = TOKENS_TOLERANCE_IN_HALF if is_half else TOKENS_TOLERANCE
    for then, now in zip(saved.losses, here.losses, strict=True):
        if not abs(now - then) <= tolerance * max(then, 1):
            return f"the loss was {then:.6g} and is now {now:.6g}"
    return None


def _compare_custom(prober: Prober, saved: Probe) -> str | None:
    batch = prober.batch_of(saved)
    try:
        here = prober.probe_batch(batch)
    except Exception as error:
        raise _UncheckedError(f"the loss fails on the probe, in evaluation mode: {error!r}") from None
    renamed = recurrent_renames(saved.gradients, here.gradients)
    then = {renamed.get(name, name): values for name, values in _values(saved).items()}
    now = _values(here)
    limits = _limits(saved, here, then, LOSS_ROUNDING)
    gaps = {name: _rms(now[name] - then[name]) for name in limits}
    if all(gaps[name] <= limit for name, limit in limits.items()):
        is_tiny = max(abs(saved.losses[0]), abs(here.losses[0])) < 10 * LOSS_ROUNDING
        if is_tiny and any(gaps[name] > limit for name, limit in _limits(saved, here, then, 0).items()):
            raise _UncheckedError(
                f"the loss was {saved.losses[0]:.3g} and is now {here.losses[0]:.3g}, which is too small to "
                "tell a fault from rounding"
            )
        return None
    if here.inputs_sha256 != saved.inputs_sha256:
        raise _UncheckedError("the data gives other values for the probe here")
    is_half = saved.half_precision or here.half_precision
    trials = _trials(prober, batch, JITTER_IN_HALF if is_half else JITTER)
    noise = {name: _rms(np.stack([trial[name] for trial in trials]) - now[name]) for name in limits}
    differing = [name for name, limit in limits.items() if not gaps[name] <= limit + DEVIATIONS * noise[name]]
    # A wrong model may be noisy enough to hide in that allowance, but its losses then lie apart from these.
    losses = [trial[_LOSS][0] for trial in trials]
    apart = max(min(losses) - max(saved.losses), min(saved.losses) - max(losses))
    if len(saved.losses) == SEEDS and apart > limits[_LOSS] + noise[_LOSS]:
        differing.append(_LOSS)
    if not differing:
        log.info(
            "The loss draws random numbers or rounds coarsely, so the probe is compared within that noise."
        )
        return None
    if _LOSS in differing:
        return f"the loss was {saved.losses[0]:.6g} and is now {here.losses[0]:.6g}"
    return f"the loss is alike, but the gradient of `{max(differing, key=gaps.__getitem__)}` is another"


def _values(probe: Probe) -> dict[str, Array]:
    """Return the loss, and the projections of each gradient."""
    projections = {name: np.array(summary[-PROJECTIONS:]) for name, summary in probe.gradients.items()}
    return {_LOSS: np.array(probe.losses[:1]), **projections}


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def _limits(saved: Probe, here: Probe, then: dict[str, Array], rounding: float) -> dict[str, float]:
    """Return the difference that is allowed in any case, for each value that both probes have."""
    loss = max(abs(saved.losses[0]), abs(here.losses[0]))
    limits = {_LOSS: LOSS_TOLERANCE * loss + rounding}
    norms = {name: summary[0] for name, summary in here.gradients.items() if name in then}
    largest = max((summary[0] for probe in (saved, here) for summary in probe.gradients.values()), default=0)
    doubt = rounding / max(loss, 1e-30)  # The gradients of a loss near zero are as uncertain as it is.
    # A gradient that is zero in theory is all rounding, so its own size is no measure for it.
    floor = (1e-4 + doubt) * largest
    return limits | {name: GRADIENT_TOLERANCE * norm + floor for name, norm in norms.items()}


def _trials(prober: Prober, batch: Call, jitter: float) -> list[dict[str, Array]]:
    """Return the probe's values with other random numbers and slightly other weights."""
    engine, random = prober.engine, np.random.default_rng(0)
    trials = []
    weights = {name: engine.get(WEIGHTS, name) for name in engine.layouts()[WEIGHTS].native}
    for seed in range(1, TRIALS + 1):
        for name, weight in weights.items():
            factor = 1 + jitter * random.standard_normal(weight.shape, np.float32)
            engine.put(WEIGHTS, name, np.asarray(weight * factor))
        trials.append(_values(prober.probe_batch(batch, seed)))
    for name, weight in weights.items():
        engine.put(WEIGHTS, name, weight)
    return trials

"""Compares a run's estimated memory with what its devices have, and finds settings with which it fits."""

import itertools
import logging
import socket
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from unified_trainer.config.files import parse_config
from unified_trainer.config.overrides import apply_overrides
from unified_trainer.config.schema import RunConfig
from unified_trainer.data.feed import Feed
from unified_trainer.distributed.world import World
from unified_trainer.engine.device import DeviceInfo
from unified_trainer.engine.footprint import MIB
from unified_trainer.engine.protocol import Batch
from unified_trainer.engine.targets import (
    deduplicate_prefix,
    trimmed,
    unpacked,
    with_short_spread,
    without_unread_fields,
)
from unified_trainer.jobs.memory.estimate import (
    DecodeLoad,
    Estimator,
    chunk_tokens,
    full_length,
    micro_batch_rows,
)
from unified_trainer.jobs.memory.sizes import ModelSizes
from unified_trainer.jobs.train.start import Start
from unified_trainer.models import ModelConfig
from unified_trainer.models.lookback import SPREAD
from unified_trainer.plugins.backends import Backend
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.memory import Limit, in_units, machine_limit, process_limits

log = logging.getLogger(__name__)

LEAST, MOST = 0.75, 4 / 3
"""The factors on the estimate between which the true peak is taken to lie."""
_IMPORT_BYTES = 512 * MIB
"""As much of what a process holds is surely its imports. A notebook's may have freed the rest for reuse."""
_STEPS_TO_READ = 8
_MAX_TOKENS_TO_READ = 2**25
"""A larger batch is taken to have full rows, since collating it may itself take too much memory."""
_MIN_SEQ_LEN = 128
_MIN_CHUNK = 512
"""Shorter chunks leave an accelerator waiting, and their states take up what they save."""


class Demand(NamedTuple):
    """What a run takes of one memory, in bytes."""

    least: float
    expected: float
    most: float
    size: float
    owner: str

    @property
    def surely_fits(self) -> bool:
        return self.most <= self.size


class Verdict(NamedTuple):
    is_too_large: bool
    """True if it clearly cannot fit, and false if it only may not."""
    message: str


@dataclass(frozen=True)
class MemoryCheck:
    """A run on its devices, of which this machine has `machine_devices` and this process `local_devices`."""

    config: RunConfig
    sizes: ModelSizes
    backend: Backend
    device: DeviceInfo
    machine_devices: int = 1
    local_devices: int = 1
    is_new: bool = True
    """False if the run goes on from a checkpoint, so that only free fields may change."""
    loads: Sequence[DecodeLoad] = ()
    frozen_bytes: int = 0

    def estimator(self, config: RunConfig, length: int | None = None) -> Estimator:
        """Return the arithmetic for a config, whose rows are full unless `length` says how long they are."""
        footprint = self.backend.load().footprint(self.device, config)
        length = length if length and footprint.trims_rows else full_length(config)
        rows = getattr(config.objective, "decode_batch_size", None)
        loads = [load._replace(rows=rows) if load.rows else load for load in self.loads]
        local = self.local_devices
        return Estimator(config, self.sizes, self.device, footprint, length, local, loads, self.frozen_bytes)

    def surely_fits(self, config: RunConfig) -> bool:
        return all(demand.surely_fits for demand in self._demands(config))

    def verdict(self, seen: int, longest: int) -> Verdict | None:
        """Judge a run that has a row of `seen` tokens, and none over `longest`. None means that it fits."""
        demand = max(self._demands(self.config, longest), key=lambda demand: demand.most / demand.size)
        if demand.surely_fits:
            return None
        exceeded = [demand for demand in self._demands(self.config, seen) if demand.least > demand.size]
        demand = min(exceeded, key=lambda demand: demand.size, default=demand)
        sizes = f"it needs about {in_units(demand.expected)}, and {demand.owner} has {in_units(demand.size)}"
        outlook = "cannot fit in memory" if exceeded else "may run out of memory"
        return Verdict(bool(exceeded), f"The run {outlook}: {sizes}. {self._advice()}")

    def _demands(self, config: RunConfig, length: int | None = None) -> Iterator[Demand]:
        estimator = self.estimator(config, length)
        estimate, device = estimator.estimate(), self.device
        needs = [estimate.scaled(factor) for factor in (LEAST, 1, MOST)]
        if device.memory:
            least, expected, most = needs
            yield Demand(least, expected, most, device.memory, f"its device ({device.kind})")

        def of_host(limit: Limit, devices: int, owner: str) -> Demand:
            """Add up what some devices need, and what their processes hold now."""
            used = max(0, limit.used / self.local_devices - estimate.tokenizer)  # It is loaded already.
            held = min(used, _IMPORT_BYTES / self.local_devices), used, used
            more = [devices * need for need in needs]
            if not device.shares_host_memory:  # Only one copy of the state is saved.
                more = [min(devices, config.parallel.shard_count) * estimator.saved_at_once()] * 3
            least, expected, most = (need + devices * own for need, own in zip(more, held, strict=True))
            return Demand(least, expected, most, limit.size, owner)

        shared = f", with all of {self.machine_devices} devices on it," if self.machine_devices > 1 else ""
        yield of_host(machine_limit(), self.machine_devices, f"this machine{shared}")
        for limit in process_limits():
            yield of_host(limit, self.local_devices, "this process, by `ulimit`,")

    def _advice(self) -> str:
        if overrides := self.fitting_overrides():
            drops = ""
            if any(override.startswith("data.seq_len") for override in overrides):
                drops = " `data.overlong` says what becomes of longer examples."
            return f"It would fit with `{' '.join(overrides)}`.{drops}"
        can_shard = self.config.optimizer.name in self.backend.sharded_optimizers
        has_own_memory = not self.device.shares_host_memory
        more = ", more devices with `parallel.strategy=fsdp`," if can_shard and has_own_memory else ""
        return f"No setting is sure to make it fit. Choose a smaller model{more} or a larger device."

    def fitting_overrides(self) -> list[str] | None:
        """Return the least harmful overrides with which full rows surely fit, or None if there are none."""
        rows, objective = micro_batch_rows(self.config), self.config.objective
        if objective.type == "grpo":  # The setting counts completions.
            rows = self.config.training.micro_batch_size or objective.num_generations
        one_row = ["training.micro_batch_size=1"] if rows > 1 else []
        chosen: list[str] = []
        remedies = self._remedies()
        while not self._fits_with([*one_row, *chosen]):
            if (remedy := next(remedies, None)) is None:
                return None
            if self._changed([*chosen, remedy]):
                chosen.append(remedy)
        for remedy in reversed(chosen[:-1]):  # A later remedy may have made it needless.
            if self._fits_with([*one_row, *(others := [other for other in chosen if other != remedy])]):
                chosen = others
        if self._fits_with(chosen):
            return chosen
        sizes = ([f"training.micro_batch_size={size}", *chosen] for size in _halves(rows, 1))
        return next(filter(self._fits_with, sizes))

    def _remedies(self) -> Iterator[str]:
        """Yield the overrides that may save memory, the least harmful first. Some may be invalid."""
        config = self.config
        model, parallel = config.model, config.parallel
        if self.estimator(config).estimate().caches:
            for rows in _halves(config.evaluation.decode_batch_size, 1):
                yield f"evaluation.decode_batch_size={rows}"
            for rows in _halves(getattr(config.objective, "decode_batch_size", 0), 1):
                yield f"objective.decode_batch_size={rows}"
        if config.checkpoint.save_async:
            yield "checkpoint.save_async=false"
        # The first cut of a row costs what checkpointing does, and further ones nothing.
        for length in _halves(chunk_tokens(config) or full_length(config), _MIN_CHUNK):
            yield f"training.chunk_length={length}"
        if not config.training.activation_checkpointing:
            yield "training.activation_checkpointing=true"
        if config.training.precision == "fp32" and self.device.has_bf16:
            yield "training.precision=bf16"
        is_wide = (self.sizes.stored_in if model.frozen_dtype == "auto" else model.frozen_dtype) == "fp32"
        if is_wide and model.has_adapter:
            yield "model.frozen_dtype=bf16"
        if (
            parallel.shard_count < parallel.devices
            and config.optimizer.name in self.backend.sharded_optimizers
        ):
            yield "parallel.shard_size=null" if parallel.shard_size else "parallel.strategy=fsdp"
        if not self.is_new:
            return
        if model.pretrained and not model.has_adapter:
            yield "model.lora.rank=8"
            if is_wide:
                yield "model.frozen_dtype=bf16"
        if model.pretrained and not (model.quantization or self.sizes.packed):
            yield "model.quantization.bits=4"
        for length in _halves(config.data.seq_len, _MIN_SEQ_LEN) if config.objective.type != "grpo" else ():
            yield f"data.seq_len={length}"

    def _changed(self, overrides: Sequence[str]) -> RunConfig | None:
        """Return the config with these overrides, or None if it would be refused."""
        try:
            return parse_config(apply_overrides(self.config.model_dump(mode="json"), overrides), "The config")
        except InputError:
            return None

    def _fits_with(self, overrides: Sequence[str]) -> bool:
        return (config := self._changed(overrides)) is not None and self.surely_fits(config)


def _halves(size: int, least: int) -> Iterator[int]:
    while (size := size // 2) >= least:
        yield size


def row_lengths(config: RunConfig, feed: Feed, start: Start, steps: int) -> tuple[int, int]:
    """Return the longest row that is computed in the first steps, and the longest that a run may have."""
    seen, seq_len = 1, full_length(config)
    if config.objective.type == "grpo":  # Its rows have yet to be sampled.
        return seen, seq_len
    if config.training.batch_size * seq_len > _MAX_TOKENS_TO_READ:
        return seq_len, seq_len
    with closing(feed.step_batches(start.state.position)) as batches:  # type: ignore[type-var]
        for step_batch in itertools.islice(batches, min(steps, _STEPS_TO_READ)):
            seen = max(seen, *(_computed_length(config, batch) for batch in step_batch.micro_batches))
    return seen, seen if 0 < steps <= _STEPS_TO_READ else seq_len


def _computed_length(config: RunConfig, batch: Batch) -> int:
    """Return the tokens that an engine computes of a micro-batch, for each of its rows."""
    if isinstance(config.model, ModelConfig):
        model = config.model.architecture()
        batch = with_short_spread(without_unread_fields(trimmed(deduplicate_prefix(batch, model), 1), model))
        return int(batch.get(SPREAD, batch["labels"]).shape[1])
    return -(-sum(rows["labels"].size for rows in unpacked(batch)) // micro_batch_rows(config))


def memory_check_of(
    config: RunConfig,
    backend: Backend,
    device: DeviceInfo,
    start: Start,
    machine_devices: int,
    local: int,
    loads: Sequence[DecodeLoad],
    frozen_bytes: int = 0,
) -> MemoryCheck | None:
    """Return the check of a run, or None if the sizes of its model are not known."""
    if config.model.type == "custom" or (sizes := ModelSizes.of(config.model, start.saved)) is None:
        return None
    is_new = start.source is None
    return MemoryCheck(config, sizes, backend, device, machine_devices, local, is_new, loads, frozen_bytes)


def check_memory(
    config: RunConfig,
    backend: Backend,
    device: DeviceInfo,
    feed: Feed,
    start: Start,
    steps: int,
    world: World,
    loads: Sequence[DecodeLoad],
    frozen_bytes: int,
) -> None:
    """Refuse a run that clearly cannot fit, and warn of one that may not. All processes must call this."""
    local = config.parallel.devices // world.rank_info.processes
    machine = zlib.crc32(socket.gethostname().encode()) >> 1
    here = local * world.gather(machine).count(machine)
    check = memory_check_of(config, backend, device, start, here, local, loads, frozen_bytes)
    verdict = None
    if check and not check.surely_fits(config):
        verdict = check.verdict(*row_lengths(config, feed, start, steps))
    if world.any(verdict is not None and verdict.is_too_large) and config.training.check_memory:
        message = verdict.message if verdict else "The run cannot fit in the memory of another rank."
        raise InputError(f"{message} To try it as it is, set `training.check_memory=false`.")
    if verdict:
        log.warning("%s", verdict.message)

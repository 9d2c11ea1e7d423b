"""Measures what a model computes on a small probe, for its checkpoints.

A built-in model gets made-up tokens. A user's gets a few rows or the last batch, in evaluation mode. Its loss
alone would tell little, since any model's is near chance at first, so its gradients are summarised too.
"""

import copy
import hashlib
import logging
import math
from collections import deque
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, cast

import numpy as np

from unified_trainer.checkpoint.manifest import DataPosition, Probe
from unified_trainer.config.schema import RunConfig
from unified_trainer.data.feed import Feed
from unified_trainer.data.order import Position
from unified_trainer.dataflow import global_rng
from unified_trainer.dataflow.feeds import RowFeed
from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.engine.protocol import (
    BUFFERS,
    NO_TARGET,
    WEIGHTS,
    Array,
    CustomEngine,
    Engine,
    StepBatch,
)
from unified_trainer.engine.user_loss import Call
from unified_trainer.models import ModelConfig
from unified_trainer.utils.dtypes import numpy_dtype
from unified_trainer.utils.trees import is_array, leaves

log = logging.getLogger(__name__)

ROWS, TOKENS = 32, 16
"""The largest probe of a user's rows, and of a built-in model."""
PROJECTIONS = 4
SEEDS = 8
"""The number of seeds with which a loss that uses random numbers is computed."""


class Prober:
    """Makes the probe of each checkpoint of a run. Every process must make each call."""

    def __init__(self, engine: Engine, config: RunConfig, feed: Feed, assignment: DeviceAssignment) -> None:
        self.engine, self._feed = engine, feed
        self._config, self._assignment = config, assignment
        self.has_ready_batches = config.model.type == "custom" and not isinstance(feed, RowFeed)
        self._recent: deque[tuple[Position, StepBatch]] = deque(maxlen=3)
        """The latest steps of ready batches, each with its position before."""
        self._started: Iterator[StepBatch] | None = None
        self._rows: dict[int, Call] = {}
        self._has_warned = False
        self._is_random: bool | None = None
        self._count = min(ROWS, config.training.rows_at_a_time)
        if isinstance(feed, RowFeed):  # Now, since a data set with a state must not notice when a run saves.
            with suppress(Exception):  # The first step reports what is wrong with the data.
                self.rows(self._count)

    def step_batches(self, position: Position) -> Iterator[StepBatch]:
        """Return the feed's steps from this position on, and remember those that a probe may need."""
        step_batches = self._started or self._feed.step_batches(position)
        return self._remember(step_batches, position) if self.has_ready_batches else step_batches

    def _remember(self, step_batches: Any, position: Position) -> Iterator[StepBatch]:
        position = replace(position, state=position.state or {"random": global_rng.capture(None)})
        with closing(step_batches):
            for step_batch in step_batches:
                self._recent.append((position, step_batch))
                position = step_batch.position
                yield step_batch

    def record(self, position: Position) -> Probe | None:
        """Return the probe of the model as it is, with the data at this position, if there can be one."""
        model = self._config.model
        if isinstance(model, ModelConfig):
            return _if_finite(self.probe_tokens(min(TOKENS, self._config.data.seq_len)))
        if model.type != "custom":  # Transformers' code is the same on every backend that runs it.
            return None
        try:
            if not self.has_ready_batches:
                return _if_finite(self._probe_all_seeds(self.rows(self._count)))
            start, step_batch = next(recent for recent in self._recent if recent[1].position is position)
            probe = self._probe_all_seeds(step_batch.micro_batches[0])
            return _if_finite(probe.model_copy(update={"position": DataPosition.at(start).sources["train"]}))
        except Exception as error:  # It runs a user's code, and no save may be lost to that.
            if not self._has_warned:
                log.warning("The loss fails in evaluation mode, so no hand-over can be checked: %r", error)
            self._has_warned = True
            return None

    def _probe_all_seeds(self, batch: Call) -> Probe:
        """Return the probe of a batch, with the losses of further seeds if those differ."""
        probe = self.probe_batch(batch)
        if self._is_random is None:
            self._is_random = self.probe_batch(batch, 1).losses != probe.losses
        seeds = range(1, SEEDS) if self._is_random else ()
        more = [self.probe_batch(batch, seed).losses[0] for seed in seeds]
        return probe.model_copy(update={"losses": (*probe.losses, *more)})

    def batch_of(self, probe: Probe) -> Call:
        """Return the batch of a user's data that another backend probed. Call this before `step_batches`.

        A ready batch is the one before the checkpoint's position, so the data goes on from there afterwards.
        """
        if probe.position is None:
            return self.rows(probe.size)
        self._started = self._feed.step_batches(probe.position.position)
        return next(self._started).micro_batches[0]

    def rows(self, count: int) -> Call:
        """Return rows from all over the training data, whatever the batch size and the devices are."""
        if count not in self._rows:
            assert isinstance(self._feed, RowFeed)
            with global_rng.seeded(0):  # The data may augment at random.
                call = self._feed.evenly_spaced_rows(count)
            self._rows[count] = call._replace(size=count)
        return self._rows[count]

    def probe_tokens(self, length: int) -> Probe:
        """Return a built-in model's loss on the last of some made-up tokens, for two rows."""
        model, losses = self._config.model, []
        assert isinstance(model, ModelConfig)
        for row in np.random.RandomState(0).randint(model.vocab_size, size=(2, length + 1)).astype(np.int32):
            tokens = np.tile(row, (self._assignment.local, 1))
            labels = np.where(np.arange(length) < length - 1, NO_TARGET, tokens[:, 1:]).astype(np.int32)
            losses.append(self.engine.evaluate({"input_ids": tokens[:, :-1].copy(), "labels": labels}).mean)
        is_half = self._config.training.resolved_precision != "fp32"
        return Probe(size=length, losses=tuple(map(float, losses)), half_precision=is_half)

    def probe_batch(self, batch: Call, seed: int = 0) -> Probe:
        """Return a user's loss on a batch, and a summary of each gradient."""
        engine = cast(CustomEngine, self.engine)
        with global_rng.seeded(seed):
            # The batch is copied, since a loss may work in place.
            loss, gradient_of = engine.loss_and_gradients(copy.deepcopy(batch), seed)
        layout, summaries = engine.layouts()[WEIGHTS].for_gradients(), {}
        is_half = any(spec.dtype.endswith("float16") for spec in engine.layouts()[BUFFERS].native.values())
        for name, spec in layout.stored.items():
            if gradient_of and name not in layout.folds and all(spec.shape):
                gradient = layout.gather(name, gradient_of)
                summaries[name] = _summary(gradient)
                is_half = is_half or _came_in_half_precision(gradient)
        digest = _sha256(batch)
        return Probe(
            size=batch.size, inputs_sha256=digest, losses=(loss,), gradients=summaries, half_precision=is_half
        )


def _if_finite(probe: Probe) -> Probe | None:
    numbers = (*probe.losses, *(number for summary in probe.gradients.values() for number in summary))
    return probe if all(map(math.isfinite, numbers)) else None


def _summary(gradient: Array) -> tuple[float, ...]:
    """Return a tensor's norm, and its products with a few fixed random tensors."""
    matrix = gradient.reshape(len(gradient) if gradient.ndim else 1, -1)
    random = np.random.RandomState(0)
    left, right = (random.normal(size=(size, PROJECTIONS)).astype(np.float32) for size in matrix.shape)
    with np.errstate(all="ignore"):
        numbers = (np.linalg.norm(matrix), *(left * (matrix @ right)).sum(0))
    return tuple(float(f"{number:.6g}") for number in numbers)


def _came_in_half_precision(gradient: Array) -> bool:
    """Return whether a gradient has come through bf16 or fp16, which leaves its last 13 bits at zero."""
    some = np.unique(gradient.flat[:256].astype(np.float32))
    return len(some) >= 4 and not (some.view(np.uint32) & 0x1FFF).any()


def _sha256(batch: Call) -> str:
    """Hash a batch's values to eight bits each, whatever their names, dtypes and order of axes."""
    chunks = []
    for leaf in filter(is_array, leaves(batch)):
        try:
            array = np.asarray(leaf)
        except (TypeError, ValueError, RuntimeError):  # It is on an accelerator, or in bf16.
            array = np.array(leaf.tolist())
        if array.dtype.kind in "fiub":
            rounded = array.astype(np.float32).astype(numpy_dtype("bfloat16")).astype("<f4")
            chunks.append(np.sort(rounded, axis=None).tobytes())
    return hashlib.sha256(b"".join(sorted(chunks))).hexdigest()

"""Connects a run's objective to its engine, with a teacher, a reference's scores, or a way to sample."""

import gc
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import cast

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save

from unified_trainer.config.schema import RunConfig
from unified_trainer.distributed.assignment import SINGLE_DEVICE, DeviceAssignment
from unified_trainer.distributed.world import SINGLE_PROCESS, World
from unified_trainer.engine.objective import Objective
from unified_trainer.engine.protocol import WEIGHTS, Array, Engine, LanguageEngine
from unified_trainer.evaluation.sharing import SharedDecoding
from unified_trainer.jobs.data.objectives import shares_prompts
from unified_trainer.jobs.data.opening import RunData
from unified_trainer.jobs.memory.estimate import DecodeLoad
from unified_trainer.jobs.train.checkpoint_files import prompting_texts
from unified_trainer.jobs.train.frozen_models import FrozenModel
from unified_trainer.jobs.train.start import Start
from unified_trainer.model_io.saved_model import GENERATION_CONFIG
from unified_trainer.objectives.groups import GroupFeed
from unified_trainer.objectives.grpo import REFERENCE, SAMPLED
from unified_trainer.objectives.pairs import PairFeed, Pairs, PairValidation, in_blocks
from unified_trainer.objectives.replies import ReplyBatcher
from unified_trainer.plugins.backends import Backend
from unified_trainer.utils.console import count_progress
from unified_trainer.utils.errors import InputError

log = logging.getLogger(__name__)

SCORES = "reference_scores.safetensors"
"""The file of a checkpoint with an array of [pairs, 2] for each `Pairs.key`."""
_LONG_SCORING_SECONDS = 300
"""If the reference's pass takes longer, the first step is saved, so that a crash does not lose the scores."""


@dataclass
class ObjectiveSetup:
    """Prepares an objective in three calls: `check_frozen_model`, `before_engine` and `connect`.

    Every process makes each call. This base class serves the next-token loss, and any objective that needs
    no other model.
    """

    config: RunConfig
    backend: Backend
    data: RunData
    start: Start
    world: World
    assignment: DeviceAssignment
    progress: bool
    watch_for_stop: Callable[[], Callable[[], bool]] = lambda: lambda: False
    """Starts to catch signals, and returns the function that says whether the run is asked to pause."""

    def __post_init__(self) -> None:
        self.files: dict[str, bytes] = {}
        """What each checkpoint keeps for the objective."""
        self.wants_early_save = False
        """True if those files took so long to make that the first step should be saved."""
        continued = self.start.source if self.start.is_continued else None
        self.record = continued.manifest.frozen if continued else None
        """What each checkpoint says of the teacher or the reference."""

    def check_frozen_model(self) -> int:
        """Check the teacher or reference, if it is needed. Return the bytes of it that stay in memory."""
        return 0

    @property
    def loads(self) -> list[DecodeLoad]:
        """What the objective decodes in training, for the estimate of memory."""
        return []

    @property
    def failure(self) -> Exception | None:
        """The error with which the feed has ended."""
        return None

    def before_engine(self) -> None:
        """Do the work for which another model is in memory, while the one that trains is not yet."""

    def connect(self, engine: Engine) -> None:
        """Hand the objective to an engine that holds the weights of the start."""
        if self.data.objective:
            cast(LanguageEngine, engine).use_objective(self.data.objective)

    def _frozen(self, role: str) -> FrozenModel:
        return FrozenModel(self.config, self.backend, self.data, self.start, role)

    def _engine_of(self, frozen: FrozenModel, objective: Objective | None = None) -> LanguageEngine:
        engine, self.record = frozen.new_engine(self.config, self.assignment), frozen.record
        if objective:
            engine.use_objective(objective)
        return engine


class _Distillation(ObjectiveSetup):
    """Keeps the teacher in an engine of its own, beside the student's."""

    @cached_property
    def _teacher(self) -> FrozenModel:
        return self._frozen("teacher")

    def check_frozen_model(self) -> int:
        return self._teacher.bytes

    def connect(self, engine: Engine) -> None:
        assert self.data.objective is not None
        cast(LanguageEngine, engine).use_objective(self.data.objective, self._engine_of(self._teacher))


class _WithReference(ObjectiveSetup):
    @cached_property
    def _reference(self) -> FrozenModel:
        return self._frozen("reference")

    def _batcher_for_reference(self, own: ReplyBatcher) -> ReplyBatcher:
        return replace(own, shares_prompts=shares_prompts(self._reference.model))


class _ScoredPairs(_WithReference):
    """Scores the pairs that the run will reach, and that its checkpoint has no scores of.

    If the run is asked to pause meanwhile, it scores only what its next step needs. That step's checkpoint
    keeps the scores so far, and the next start computes the others.
    """

    def check_frozen_model(self) -> int:
        source = self.start.source if self.start.is_continued else None
        has_moved = source and getattr(source.config.objective, "reference", None) != self._reference.path
        if self._unscored or has_moved:
            self.record = self._reference.record
        return 0

    def before_engine(self) -> None:
        if self._unscored and not self._reference.is_the_start:
            self._score(self._engine_of(self._reference, self.data.objective))
            gc.collect()

    def connect(self, engine: Engine) -> None:
        super().connect(engine)
        if self._unscored and self._reference.is_the_start:
            self.record = self._reference.record
            self._score(cast(LanguageEngine, engine))
        self.files[SCORES] = save({pairs.key: cast(Array, pairs.scores) for pairs, _ in self._needed})

    @cached_property
    def _needed(self) -> list[tuple[Pairs, NDArray[np.int64]]]:
        """The validation pairs of each source and then the training pairs, with the indices to score."""
        feed, validation, start = cast(PairFeed, self.data.feed), self.data.validation, self.start
        held_out = [pairs for _, pairs in cast(PairValidation, validation).sources] if validation else []
        if start.source and start.is_continued:
            start.source.verify([SCORES])
            stored = load_file(start.source.path / SCORES)
            for pairs in (feed.pairs, *held_out):
                pairs.scores = stored.get(pairs.key, pairs.scores)
        for pairs in held_out:  # They may be the same as others, and one array is stored.
            pairs.scores = next(one.scores for one in (feed.pairs, *held_out) if one.key == pairs.key)
        reached = feed.reached(start.state.position, start.last_step - start.state.step)
        return [*((pairs, np.arange(len(pairs.rows))) for pairs in held_out), (feed.pairs, reached)]

    @property
    def _unscored(self) -> int:
        return sum(len(pairs.unscored(indices)) for pairs, indices in self._needed)

    def _score(self, engine: LanguageEngine) -> None:
        feed = cast(PairFeed, self.data.feed)
        batcher, next_pairs = self._batcher_for_reference(feed.batcher), feed.rows(self.start.state.position)
        total, done = self._unscored, 0
        is_asked_to_stop, began = self.watch_for_stop(), time.monotonic()
        log.info("Scoring %s pairs with the reference. The checkpoints keep the scores.", f"{total:,}")
        with count_progress("pairs", shown=self.progress) as show:

            def advance(count: int) -> None:
                nonlocal done
                show(done := min(total, done + count), total)

            for pairs, indices in self._needed:
                for block in in_blocks(pairs.unscored(indices), batcher):
                    can_step = pairs is feed.pairs and not len(pairs.unscored(next_pairs))
                    if can_step and self.world.any(is_asked_to_stop()):
                        log.info("Pausing after one step, with %s pairs yet to score.", f"{self._unscored:,}")
                        return
                    pairs.score(block, engine, batcher, self.world, advance)
                    if failed := len(pairs.unscored(block)):
                        raise InputError(
                            f"The reference's scores of {failed:,} pairs are not finite. Name a sound model, "
                            "or set `training.precision` to bf16 or fp32."
                        )
        self.wants_early_save = self.world.any(time.monotonic() - began >= _LONG_SCORING_SECONDS)


class _Sampling(_WithReference):
    """Lets GRPO's feed sample from the engine. Under an adapter, it stands in for the reference too."""

    _first_adapter: Mapping[str, Array] | None = None

    @property
    def _feed(self) -> GroupFeed:
        return cast(GroupFeed, self.data.feed)

    @property
    def _has_reference(self) -> bool:
        return self._feed.rollouts.settings.beta > 0

    @property
    def _swaps_adapters(self) -> bool:
        return self._has_reference and self._reference.path is None and self.config.model.has_adapter

    def check_frozen_model(self) -> int:
        return self._reference.bytes if self._has_reference and not self._swaps_adapters else 0

    @property
    def loads(self) -> list[DecodeLoad]:
        settings = self._feed.rollouts.settings
        sequences = self.config.training.batch_size * settings.num_generations
        return [DecodeLoad(sequences, self.config.data.seq_len, settings.decode_batch_size)]

    @property
    def failure(self) -> Exception | None:
        return self._feed.failure

    def before_engine(self) -> None:
        if self._swaps_adapters and not self._reference.is_the_start:
            self._first_adapter = _weights_of(self._engine_of(self._reference))
            gc.collect()

    def connect(self, engine: Engine) -> None:
        super().connect(engine)
        feed, rollouts, model = self._feed, self._feed.rollouts, cast(LanguageEngine, engine)
        stops = prompting_texts(self.config, self.data, self.start.saved).get(GENERATION_CONFIG)
        rollouts.prompter = replace(rollouts.prompter, generation_config=stops)
        rollouts.decoding = SharedDecoding(model.decoder, self.world, self.assignment.sharded)
        if rollouts.settings.num_iterations > 1:
            feed.scorers[SAMPLED] = lambda: nullcontext((model, feed.batcher))
        if self._swaps_adapters:
            self.record = self._reference.record
            first = self._first_adapter or _weights_of(model)
            feed.scorers[REFERENCE] = partial(_with_weights, model, first, feed.batcher)
        elif self._has_reference:
            reference = self._engine_of(self._reference, self.data.objective)
            batcher = self._batcher_for_reference(feed.batcher)
            feed.scorers[REFERENCE] = lambda: nullcontext((reference, batcher))


def set_up_objective(
    config: RunConfig,
    backend: Backend,
    data: RunData,
    start: Start,
    world: World = SINGLE_PROCESS,
    assignment: DeviceAssignment = SINGLE_DEVICE,
    progress: bool = False,
) -> ObjectiveSetup:
    """Return the setup that the config's objective needs. It opens no model yet."""
    kind = {"distill": _Distillation, "grpo": _Sampling}.get(config.objective.type, ObjectiveSetup)
    if getattr(data.objective, "has_reference", False):
        kind = _ScoredPairs
    return kind(config, backend, data, start, world, assignment, progress)


def _weights_of(engine: Engine) -> dict[str, Array]:
    return {name: engine.get(WEIGHTS, name) for name in engine.layouts()[WEIGHTS].native}


@contextmanager
def _with_weights(
    engine: LanguageEngine, weights: Mapping[str, Array], batcher: ReplyBatcher
) -> Iterator[tuple[LanguageEngine, ReplyBatcher]]:
    """Give an engine other values for the weights that train, for the time of the block."""
    own = _weights_of(engine)
    try:
        for name, value in weights.items():
            engine.put(WEIGHTS, name, value)
        yield engine, batcher
    finally:
        for name, value in own.items():
            engine.put(WEIGHTS, name, value)

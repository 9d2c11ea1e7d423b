"""The models that an objective needs beside the one that trains: a teacher, or a reference."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from unified_trainer.checkpoint.manifest import FirstModel, Frozen
from unified_trainer.config.changes import BRANCH_ADVICE
from unified_trainer.config.schema import RunConfig
from unified_trainer.data.store import sha256_of_json
from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.engine.protocol import LanguageEngine
from unified_trainer.engine.recipe import INFERENCE
from unified_trainer.jobs.data.opening import RunData
from unified_trainer.jobs.memory.sizes import ModelSizes, bytes_when_frozen, count
from unified_trainer.jobs.model_loading import first_differing_id, language_engine, load_engine, tokenizer_of
from unified_trainer.jobs.train.start import Start, start_afresh
from unified_trainer.model_io.loading import LoadOptions, open_model
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.models import TextModelConfig
from unified_trainer.plugins.backends import Backend, check_supports
from unified_trainer.utils.errors import InputError, prefix_errors


@dataclass(frozen=True)
class FrozenModel:
    """A model that a config names, or else its own at step 0. It is opened when it is first needed."""

    config: RunConfig
    backend: Backend
    data: RunData
    start: Start
    role: str
    """The field of `objective` that may name it."""

    @property
    def path(self) -> Path | None:
        return getattr(self.config.objective, self.role)

    @property
    def is_the_start(self) -> bool:
        """True if the engine that trains holds this very model before its first step."""
        return self.path is None and self._inherited is None

    @property
    def saved(self) -> SavedModel | None:
        """The saved model, opened and checked. A model trained from scratch has none for step 0."""
        return self._first.saved if self.path is None else self._named

    @property
    def record(self) -> Frozen:
        """What a checkpoint keeps, to find it again and to know it."""
        saved = self.saved
        if self._inherited:
            return self._inherited
        path, revision = (saved.path.as_posix(), saved.commit) if saved else (None, None)
        first = None if self.path else FirstModel(path=path, revision=revision, seed=self.config.seed)
        return Frozen(sha256=_fingerprint_of(saved), first=first)

    @property
    def model(self) -> TextModelConfig:
        assert self.config.model.type != "custom"
        return self.saved.config if self.path and self.saved else self.config.model

    @property
    def bytes(self) -> int:
        """The memory of its weights on each device, in an engine of its own."""
        if self.path and self.saved:
            return bytes_when_frozen(self.saved, self.config.training.resolved_precision)
        sizes = ModelSizes.of(self.model, self.saved)
        return 4 * count(sizes.parameters) // self.config.parallel.shard_count if sizes else 0

    def new_engine(self, config: RunConfig, assignment: DeviceAssignment) -> LanguageEngine:
        """Return an engine that holds it, given the run's final config. A named one is not sharded."""
        training, saved = config.training, self.saved
        assert config.model.type != "custom"
        if self.path and saved:
            with prefix_errors(f"`objective.{self.role}`"):
                return load_engine(saved, self.backend.name, ema=False, precision=training.resolved_precision)
        training = INFERENCE[1].model_copy(update={"precision": training.precision})
        engine = language_engine(config.model, self.backend, saved, INFERENCE[0], training, assignment)
        assert self.record.first is not None
        self._first.load_model(engine, config.model_copy(update={"seed": self.record.first.seed}))
        return engine

    @property
    def _inherited(self) -> Frozen | None:
        """The record in the checkpoint that the run starts from, if it still applies.

        It does in a continued run, and in a branch with its parent's objective, whose reference stays the
        parent's model at step 0.
        """
        if (source := self.start.source) is None or (record := source.manifest.frozen) is None:
            return None
        is_alike = source.config.objective.type == self.config.objective.type
        return record if self.start.is_continued or (is_alike and record.first and not self.path) else None

    @cached_property
    def _named(self) -> SavedModel:
        assert self.path is not None
        trust_code = getattr(self.config.model, "trust_code", False)
        with prefix_errors(f"`objective.{self.role}`"):
            saved = open_model(self.path, LoadOptions(trust_code=trust_code))
            self._check_fits(saved)
        self._check_is_unchanged(
            saved, f"Name the unchanged model in `objective.{self.role}`, or {BRANCH_ADVICE}"
        )
        return saved

    @cached_property
    def _first(self) -> Start:
        """A start with the weights of step 0. They lie where they did, or where the config says now."""
        if (record := self._inherited) is None:
            return self.start
        assert record.first is not None
        model, first = self.config.model, record.first
        path = Path(first.path) if first.path else None
        is_states = path == getattr(model, "state_tuning", False)  # Such a file is opened through its base.
        try:
            return self._start_from(model.pretrained if is_states else path, first.revision)
        except InputError as error:
            with suppress(InputError):
                return self._start_from(model.pretrained, model.revision)
            raise InputError(
                f"The {self.role} is the model at step 0, which is needed again: {error} Restore "
                f"{first.path}, or set `objective.{self.role}` and {BRANCH_ADVICE}."
            ) from None

    def _start_from(self, path: Path | None, revision: str | None) -> Start:
        model = self.config.model.model_copy(update={"pretrained": path, "revision": revision})
        start = start_afresh(self.config.model_copy(update={"model": model}), self.data)
        self._check_is_unchanged(start.saved, "They have changed")
        return start

    def _check_is_unchanged(self, saved: SavedModel | None, fix: str) -> None:
        if self._inherited and self._inherited.sha256 != _fingerprint_of(saved):
            assert self.start.source is not None
            raise InputError(
                f"The weights of {saved.path if saved else 'a new model'} are not those of the {self.role} "
                f"that {self.start.source.path} was trained with. {fix}."
            )

    def _check_fits(self, saved: SavedModel) -> None:
        config, model, own = self.config, saved.config, self.data.tokenizer
        assert own is not None and config.model.type != "custom"
        needed = min(own.size, config.model.vocab_size or own.size)
        if problem := _vocabulary_problem(tokenizer_of(saved), own, model.vocab_size, needed):
            raise InputError(
                f"{saved.path} has another vocabulary than the model that trains: {problem}. Name a "
                f"{self.role} with the same tokenizer."
            )
        if model.context_length and model.context_length < config.data.seq_len:
            raise InputError(
                f"{saved.path} has {model.context_length:,} positions, but `data.seq_len` is "
                f"{config.data.seq_len:,}. Lower that."
            )
        if config.training.precision == "fp16" and model.fp16_problem:
            raise InputError(f"`training.precision` is fp16, {model.fp16_problem}. Set it to bf16 or fp32.")
        check_supports(self.backend, model)


def _fingerprint_of(saved: SavedModel | None) -> str:
    return sha256_of_json([part.fingerprint for part in (saved, saved and saved.base) if part])


def _vocabulary_problem(theirs: Tokenizer, own: Tokenizer, their_ids: int, own_ids: int) -> str | None:
    if (first := first_differing_id(theirs, own)) is not None:
        return f"id {first} is {theirs.decode([first])!r} to it, but {own.decode([first])!r} in the data"
    if theirs.size_without_added != own.size_without_added or min(their_ids, theirs.size) < own_ids:
        return f"it has {min(their_ids, theirs.size):,} ids, and the data has {own_ids:,}"
    return None

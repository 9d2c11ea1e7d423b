"""The models that an objective needs beside the one that trains: a teacher, or a reference."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from unified_trainer.checkpoint.locate import open_checkpoint
from unified_trainer.config.changes import BRANCH_ADVICE
from unified_trainer.config.schema import RunConfig
from unified_trainer.data.store import sha256_of_json
from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.engine.protocol import LanguageEngine
from unified_trainer.engine.recipe import INFERENCE
from unified_trainer.jobs.memory_sizes import ModelSizes, bytes_when_frozen, count
from unified_trainer.jobs.model_loading import first_differing_id, language_engine, load_engine, tokenizer_of
from unified_trainer.jobs.run_data import RunData
from unified_trainer.jobs.start import Start, branch, start_afresh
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
        return self.path is None and self._first is self.start

    @cached_property
    def saved(self) -> SavedModel | None:
        """Its files, checked. A model that was trained from scratch has none for step 0."""
        if self.path is None:
            saved = self._first.saved
        else:
            trust_code = getattr(self.config.model, "trust_code", False)
            with prefix_errors(f"`objective.{self.role}`"):
                saved = open_model(self.path, LoadOptions(trust_code=trust_code))
                self._check_fits(saved)
        source = self.start.source if self.start.is_continued else None
        if source and source.manifest.frozen_sha256 not in (None, _fingerprint_of(saved)):
            field = f"objective.{self.role}" if self.path else "model.pretrained"
            raise InputError(
                f"The weights of {saved.path if saved else 'the first model'} are not those of the "
                f"{self.role} that {source.path} was trained with. Name the unchanged model in `{field}`, or "
                f"{BRANCH_ADVICE}."
            )
        return saved

    @property
    def fingerprint(self) -> str:
        return _fingerprint_of(self.saved)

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
        self._first.load_model(engine, config.model_copy(update={"seed": self._first_config.seed}))
        return engine

    @cached_property
    def _first(self) -> Start:
        """How the run began, or the run from which its objective has come down through branches."""
        config = self._first_config
        if not self.start.is_continued and config.checkpoint == self.config.checkpoint:
            return self.start
        with prefix_errors(f"The {self.role} is the model at step 0, which is needed again"):
            return (branch if config.checkpoint.branch_from else start_afresh)(config, self.data)

    @cached_property
    def _first_config(self) -> RunConfig:
        """The run's config, with the values by which that first run found its weights."""
        config = first = self.config
        with prefix_errors(f"The {self.role} is the model at step 0 of `checkpoint.branch_from`"):
            while (parent := _parent_of(first)) and parent.objective.type == config.objective.type:
                first = parent
        found_by = {name: getattr(first.model, name) for name in ("pretrained", "revision")}
        return config.model_copy(
            update={
                "seed": first.seed,
                "model": config.model.model_copy(update={} if config.model.lora else found_by),
                "checkpoint": config.checkpoint.model_copy(
                    update={"branch_from": first.checkpoint.branch_from}
                ),
            }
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


def _parent_of(config: RunConfig) -> RunConfig | None:
    return open_checkpoint(path).config if (path := config.checkpoint.branch_from) else None


def _fingerprint_of(saved: SavedModel | None) -> str:
    return sha256_of_json([part.fingerprint for part in (saved, saved and saved.base) if part])


def _vocabulary_problem(theirs: Tokenizer, own: Tokenizer, their_ids: int, own_ids: int) -> str | None:
    if (first := first_differing_id(theirs, own)) is not None:
        return f"id {first} is {theirs.decode([first])!r} to it, but {own.decode([first])!r} in the data"
    if theirs.size_without_added != own.size_without_added or min(their_ids, theirs.size) < own_ids:
        return f"it has {min(their_ids, theirs.size):,} ids, and the data has {own_ids:,}"
    return None

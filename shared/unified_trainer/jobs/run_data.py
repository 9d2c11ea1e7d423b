"""Opens the data that a config names, and checks that a continued run gets the data that it began with."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from unified_trainer.checkpoint.manifest import Manifest
from unified_trainer.checkpoint.run_folder import RunFolder
from unified_trainer.config.changes import BRANCH_ADVICE
from unified_trainer.config.data import STAGE_OPTIONS
from unified_trainer.config.schema import RunConfig, TrainingConfig
from unified_trainer.data.corpus import SourceRows, concat_rows, have_images, open_corpus, train_size
from unified_trainer.data.feed import Feed, ShuffledFeed
from unified_trainer.data.findings import Findings
from unified_trainer.data.mixture import MixedFeed
from unified_trainer.data.order import ORDER_VERSION, shuffled_rows
from unified_trainer.data.readers.base import memory_origin
from unified_trainer.data.reading import SourceReader
from unified_trainer.data.tokenizing.loading import load_tokenizer
from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.dataflow.feeds import BatchFeed, RowFeed
from unified_trainer.dataflow.profiles import splits_from_config
from unified_trainer.dataflow.rows import Rows
from unified_trainer.dataflow.source import BatchSource
from unified_trainer.dataflow.split import SplitOptions
from unified_trainer.distributed.assignment import SINGLE_DEVICE, DeviceAssignment
from unified_trainer.engine.custom_model import CustomModel
from unified_trainer.engine.objective import Objective
from unified_trainer.evaluation.custom import CustomValidation
from unified_trainer.evaluation.text import TextValidation
from unified_trainer.jobs.objective_data import build_objective, group_data, pair_data, prompt_sources
from unified_trainer.jobs.resolve_pretrained import load_options_of
from unified_trainer.model_io.loading import open_model
from unified_trainer.objectives.pairs import PairValidation
from unified_trainer.objectives.preferences import PairObjective
from unified_trainer.objectives.prompts import system_messages
from unified_trainer.objectives.rollouts import RewardValidation
from unified_trainer.objectives.tokens import TokenFeed, with_token_weights
from unified_trainer.utils.errors import InputError, check_choice, in_words
from unified_trainer.utils.seeds import derive_seed
from unified_trainer.utils.user_code import call_with_args, import_function

Validation = TextValidation | CustomValidation | PairValidation | RewardValidation


@dataclass(frozen=True)
class RunData:
    feed: Feed
    validation: Validation | None
    tokenizer: Tokenizer | None
    has_replies: bool = False
    findings: Findings = field(default_factory=Findings)
    """What reading the training data found out."""
    known_tokens: Sequence[NDArray[Any]] = ()
    """The tokens of each training source, as far as they have been read."""
    objective: Objective | None = None
    """The loss that the batches are for, unless it is the next token's."""


def open_data(
    config: RunConfig,
    custom_model: CustomModel | None = None,
    *,
    progress: bool = False,
    assignment: DeviceAssignment = SINGLE_DEVICE,
) -> RunData:
    """Open the training and validation data of a run. `custom_model` is the code of a user's model."""
    if custom_model is not None:
        return _open_custom_data(config, custom_model, progress, assignment)
    if config.model.add_tokens and have_images(config.data.sources("train")):
        raise InputError(
            "`model.add_tokens` does not reach the processor that reads conversations with images. Add the "
            "tokens in a run on text, and start from its export."
        )
    reader, objective = build_reader(config, progress=progress), build_objective(config)
    if objective and have_images(config.data.sources("train")):
        problem = f"is {config.objective.type}, which takes no conversations with images"
        raise InputError(f"`objective.type` {problem}. Give it text.")
    if config.objective.reads == "prompts":
        return _open_prompts(config, reader.tokenizer, assignment, objective)
    train, held_out = open_corpus(reader)
    feed: Feed
    validation: Validation
    if isinstance(objective, PairObjective):
        feed, validation = pair_data(config, objective, train, held_out, assignment)
    else:
        feed = build_feed(train, config, assignment)
        validation = TextValidation(held_out, config.training.rows_at_a_time, reader.tokenizer, assignment)
        if objective:
            feed, validation = cast(Feed, TokenFeed(feed)), replace(validation, prepare=with_token_weights)
    has_replies = any(opened.has_replies for opened in train)
    findings = Findings.merge(opened.findings for opened in train)
    tokens = [opened.known_tokens for opened in train]
    held = validation if held_out else None
    return RunData(feed, held, reader.tokenizer, has_replies, findings, tokens, objective)


def _open_prompts(
    config: RunConfig, tokenizer: Tokenizer, assignment: DeviceAssignment, objective: Objective | None
) -> RunData:
    sources = prompt_sources(config, tokenizer)
    train, held_out = sources.open()
    feed, validation = group_data(config, sources, train, held_out, assignment)
    findings = Findings(systems=system_messages(feed.questions))
    tokens = np.fromiter(itertools.chain.from_iterable(one.prompt.tokens for one in feed.questions), np.int32)
    return RunData(feed, validation if held_out else None, tokenizer, True, findings, [tokens], objective)


def _open_custom_data(
    config: RunConfig, custom_model: CustomModel, progress: bool, assignment: DeviceAssignment
) -> RunData:
    """Open the data of a user's model: what its data function returns, or the text of `data.train`."""
    find_function = partial(import_function, field="data.dataflow")
    splits = splits_from_config(custom_model.config.data.dataflow, custom_model.loss, find_function)
    if config.data.train is None:
        data, tokenizer, findings = _call_data_function(custom_model), None, Findings()
    else:
        data, tokenizer, findings = _open_text(config, progress)
    train = _as_rows_or_batches(data["train"], splits["train"], custom_model)
    held_out = _as_rows_or_batches(data.get("validation"), splits["validation"], custom_model)
    if config.data.train is None and config.data.validation_fraction:
        train, held_out = _hold_out(train, held_out, config)
    if held_out is None and (needing := list(config.evaluation.decisions())):
        raise InputError(
            f"`evaluation.{needing[0]}` needs validation data. Return some from the data function, or set "
            "`data.validation_fraction`."
        )
    if isinstance(held_out, BatchSource):
        held_out.check_reusable(2)
    micro_batch_size = config.training.rows_at_a_time
    feed: Feed
    if isinstance(train, BatchSource):
        _check_ready_batches(config.training, assignment)
        train.check_reusable(math.ceil(config.training.epochs or 1))
        feed = BatchFeed(train)
    else:
        assert train is not None
        batch_size = config.training.batch_size
        feed = RowFeed(train, splits["train"], config.seed, batch_size, micro_batch_size, assignment)
    validation = None
    if held_out is not None:
        validation = CustomValidation(held_out, splits["validation"], micro_batch_size)
    return RunData(feed, validation, tokenizer, findings=findings)


def _call_data_function(custom_model: CustomModel) -> Mapping[str, Any]:
    """Return what a user's data function gives, by split."""
    config = custom_model.config
    reference = custom_model.model.custom.data_of(custom_model.name)
    assert reference is not None
    setting = f"model.custom.{custom_model.name}.data" if custom_model.code.data else "model.custom.data"
    data = call_with_args(reference, setting, config.data.args, "data.args", {"seed": config.seed})
    if not (isinstance(data, Mapping) and "train" in data):
        data = {"train": data}
    for key in data:
        check_choice(f"split from {reference}:", key, STAGE_OPTIONS)
    if data["train"] is None:
        raise InputError(f"`{setting}` returned no training data. Return rows or batches.")
    return data


def _as_rows_or_batches(data: Any, split: SplitOptions, model: CustomModel) -> Rows | BatchSource | None:
    if data is None:
        return None
    name = f"{model.model.custom.data_of(model.name)}()[{split.kind!r}]"
    return Rows.from_data(data, f"`{name}`") or BatchSource(data, split, name, seed=model.config.seed)


def _hold_out(rows: Any, validation: Any, config: RunConfig) -> tuple[Rows, Rows]:
    """Split rows for `data.validation_fraction`, at random, since a table is often sorted by its label."""
    if validation is not None or not isinstance(rows, Rows):
        why = "batches, not rows" if validation is None else "validation data itself"
        raise InputError(f"`data.validation_fraction` is set, but the data function gives {why}. Remove it.")
    order = shuffled_rows(np.arange(rows.count), rows.count, derive_seed(config.seed, "validation"), 0)
    end = train_size(rows.count, config.data.validation_fraction)
    return rows.subset(np.sort(order[:end])), rows.subset(np.sort(order[end:]))


def _check_ready_batches(training: TrainingConfig, assignment: DeviceAssignment) -> None:
    """Refuse the settings that need rows, for a data function that gives batches."""
    if sizes := list(training.model_dump(exclude_defaults=True, include={"batch_size", "micro_batch_size"})):
        fix = "Remove it, or return rows: a tuple or mapping of arrays, or an indexed data set."
        raise InputError(f"`training.{sizes[0]}` has no effect, since the data function gives batches. {fix}")
    if assignment.local < assignment.devices:
        raise InputError(
            "`parallel.devices` is above 1, but the data function gives ready batches, which processes "
            "cannot divide. Return rows, or use one device."
        )


def tokenizer_for(config: RunConfig, added: Sequence[str]) -> Tokenizer:
    """Return the config's tokenizer with these further tokens."""
    stores = [source.path for source in config.data.sources("train")]
    near = (config.output_dir, config.checkpoint.branch_from, config.model.pretrained, *stores)
    return load_tokenizer(config.data.tokenizer, [path for path in near if path], added=added)


def build_reader(config: RunConfig, *, progress: bool = False) -> SourceReader:
    return SourceReader(
        config.data,
        tokenizer_for(config, config.model.add_tokens),
        config.seed,
        progress,
        model_folder=partial(_model_folder, config) if config.model.type == "transformers" else None,
        vocab_size=getattr(config.model, "vocab_size", None),
        reads_pairs=config.objective.reads == "pairs",
    )


def _model_folder(config: RunConfig) -> Path:
    """Return the folder with the model's settings. A run that has started has a copy of them."""
    folder = RunFolder(config.output_dir)
    for path in map(folder.checkpoint_path, folder.saved_steps()[::-1]):
        if (path / "config.json").exists():
            return path
    assert config.model.pretrained is not None
    return open_model(config.model.pretrained, load_options_of(dict(config.model))).folder


def build_feed(
    sources: list[SourceRows], config: RunConfig, assignment: DeviceAssignment = SINGLE_DEVICE
) -> Feed:
    """Return the feed of the training sources. Sources without weights are read as one."""
    sizes = config.seed, config.training.batch_size, config.training.rows_at_a_time, assignment
    if not is_mixture(sources):
        return ShuffledFeed(concat_rows(sources), *sizes)
    if "epoch" in (config.evaluation.eval_steps, config.checkpoint.save_steps):
        raise InputError(
            "A mixture or a stream has no epochs. Give `eval_steps` and `save_steps` as numbers."
        )
    return MixedFeed(sources, *sizes)


def is_mixture(sources: list[SourceRows]) -> bool:
    return any(opened.source.streaming or (opened.source.weight and len(sources) > 1) for opened in sources)


def _open_text(config: RunConfig, progress: bool) -> tuple[Mapping[str, Any], Tokenizer, Findings]:
    """Return the rows of a config's text for a user's model, by split."""
    reader = build_reader(config, progress=progress)
    train, validation = open_corpus(reader)
    if is_mixture(train):
        raise InputError(
            "`data.train` has a `weight` or `streaming`, which `model.type: custom` lacks. Remove them."
        )
    rows = {"train": concat_rows(train), "validation": concat_rows(validation) if validation else None}
    return rows, reader.tokenizer, Findings.merge(opened.findings for opened in train)


def check_same_data(config: RunConfig, data: RunData, manifest: Manifest, where: object) -> None:
    """Refuse data other than what the checkpoint at `where` was trained on."""
    assert manifest.config is not None
    saved = manifest.data
    is_text = config.data.train is not None
    identity = saved.sources["train"].identity
    if identity != data.feed.identity:
        # A stored config without `drop` is from a release that read some records otherwise.
        if "drop" not in manifest.config.data.model_fields_set and (notes := +data.findings.notes):
            raise InputError(
                f"`data.train`: {config.data.paths('train')} does not give the examples that {where} was "
                "trained on. If the data has changed, name it as it was. If not, the earlier release that "
                "wrote the run lost content or trained the wrong part. Today the data is read so: "
                f"{in_words(notes)}. The run can still be evaluated and exported. To train on from it, "
                f"{BRANCH_ADVICE}."
            )
        if any(memory_origin(source.path) for source in config.data.sources("train")):
            raise InputError(
                f"`train_data` is not what {where} was trained on. Give the same records in the same order, "
                f"with the seed of any shuffle or split, and the same tokenizer, or {BRANCH_ADVICE}."
            )
        if is_text:
            raise InputError(
                f"`data.train`: the text of {config.data.paths('train')} is not what {where} was "
                f"trained on, which was in {manifest.config.data.paths('train')}. Name that text, with the "
                f"same tokenizer and weights, or {BRANCH_ADVICE}."
            )
        raise InputError(
            f"The data function gives {data.feed.identity}, but {where} was trained on "
            f"{identity}. Give it the same data, or {BRANCH_ADVICE}."
        )
    expected = (ORDER_VERSION, data.feed.next_batch_sha256(saved.position))
    if (saved.order_version, saved.next_batch_sha256) != expected:
        why = "the data function gives other values. Give it the same data"
        if is_text:
            why = "it was written with another data order. Continue with the release that wrote it"
        raise InputError(f"The next batch is not the one that {where} expects: {why}, or {BRANCH_ADVICE}.")

"""Opens the data that a config names, as a feed and a validation."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from unified_trainer.checkpoint.run_folder import RunFolder
from unified_trainer.config.schema import RunConfig
from unified_trainer.data.corpus import SourceRows, concat_rows, have_images, open_corpus
from unified_trainer.data.feed import Feed, ShuffledFeed
from unified_trainer.data.findings import Findings
from unified_trainer.data.mixture import MixedFeed
from unified_trainer.data.reading import SourceReader
from unified_trainer.data.tokenizing.loading import load_tokenizer
from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.distributed.assignment import SINGLE_DEVICE, DeviceAssignment
from unified_trainer.engine.custom_model import CustomModel
from unified_trainer.engine.objective import Objective
from unified_trainer.evaluation.custom import CustomValidation
from unified_trainer.evaluation.text import TextValidation
from unified_trainer.jobs.data.custom import call_data_function, dataflow_of, feed_and_validation
from unified_trainer.jobs.data.objectives import build_objective, group_data, pair_data, prompt_sources
from unified_trainer.jobs.resolve.pretrained import load_options_of
from unified_trainer.model_io.loading import open_model
from unified_trainer.objectives.pairs import PairValidation
from unified_trainer.objectives.preferences import PairObjective
from unified_trainer.objectives.prompts import PromptCache, PromptSources, system_messages
from unified_trainer.objectives.rollouts import RewardValidation
from unified_trainer.objectives.tokens import TokenFeed, with_token_weights
from unified_trainer.utils.errors import InputError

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
    prompts: PromptCache | None = None,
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
        return _open_prompts(config, prompt_sources(config, reader.tokenizer, prompts), assignment, objective)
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
    config: RunConfig, sources: PromptSources, assignment: DeviceAssignment, objective: Objective | None
) -> RunData:
    train, held_out = sources.open()
    feed, validation = group_data(config, sources, train, held_out, assignment)
    findings = Findings(systems=system_messages(feed.questions))
    tokens = np.fromiter(itertools.chain.from_iterable(one.prompt.tokens for one in feed.questions), np.int32)
    return RunData(
        feed,
        validation if held_out else None,
        sources.prompter.tokenizer,
        has_replies=True,
        findings=findings,
        known_tokens=[tokens],
        objective=objective,
    )


def _open_custom_data(
    config: RunConfig, custom_model: CustomModel, progress: bool, assignment: DeviceAssignment
) -> RunData:
    """Open the data of a user's model: what its data function returns, or the text of `data.train`."""
    splits = dataflow_of(custom_model)
    if config.data.train is None:
        data, tokenizer, findings = call_data_function(custom_model), None, Findings()
    else:
        data, tokenizer, findings = _open_text(config, progress)
    feed, validation = feed_and_validation(config, custom_model, data, splits, assignment)
    return RunData(feed, validation, tokenizer, findings=findings)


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

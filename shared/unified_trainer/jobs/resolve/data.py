"""Gives a config the values that follow from its data, or from the run that it continues."""

import logging
from contextlib import suppress
from typing import Any

from unified_trainer.checkpoint.locate import open_checkpoint
from unified_trainer.config.data import WORLD
from unified_trainer.config.files import parse_config
from unified_trainer.config.schema import RunConfig
from unified_trainer.data.default_template import default_template
from unified_trainer.data.seq_len import choose_seq_len
from unified_trainer.jobs.data.given import check_has_data
from unified_trainer.jobs.data.objectives import prompt_sources
from unified_trainer.jobs.data.opening import build_reader
from unified_trainer.objectives.prompts import PromptCache
from unified_trainer.utils.errors import InputError

log = logging.getLogger(__name__)


def revalidate(config: RunConfig, **data: Any) -> RunConfig:
    """Check a config again, with some fields of `data` replaced. `model_copy` checks nothing."""
    values = config.model_dump(warnings=False)
    for section, name in (("data", "seq_len"), ("model", "context_length")):
        if name not in getattr(getattr(config, section), "model_fields_set", (name,)):
            values[section].pop(name, None)  # So that it is derived again
    values["data"] |= data
    return parse_config(values, "The config")


def resolve_data_defaults(
    config: RunConfig,
    continued: RunConfig | None,
    *,
    progress: bool = False,
    prompts: PromptCache | None = None,
) -> RunConfig:
    """Decide `data.seq_len`, `data.overlong` and a World model's `data.chat_template` where the user has not.

    `continued` is the stored config of the run that goes on, whose values hold whatever today's defaults are.
    `prompts` keeps what is read of GRPO's data, for `open_data`.
    """
    check_has_data(config)
    if template := _default_template(config, continued, progress):
        config = revalidate(config, chat_template=template)
    is_unset = "seq_len" not in config.data.model_fields_set
    if continued:
        config = _with_kept_chunks(config, continued)
        seq_len = (continued if is_unset else config).data.seq_len
        return revalidate(config, seq_len=seq_len, overlong=config.data.overlong or continued.data.overlong)
    if not is_unset or config.data.train is None:
        return config
    model = config.model
    minimum = 0
    context = getattr(model, "context_length", None) if "context_length" in model.model_fields_set else None
    if parent := _parent_of(config):  # Rows of its length let a branch go on where its parent stood.
        context = context or getattr(parent.model, "context_length", None)
        minimum = min(parent.data.seq_len, context or parent.data.seq_len)
    reader = build_reader(config, progress=progress)
    if config.objective.reads == "prompts":
        seq_len = max(prompt_sources(config, reader.tokenizer, prompts).seq_len(context), minimum)
    else:
        seq_len = max(choose_seq_len(reader, context), minimum)
    if seq_len != config.data.seq_len:
        log.info("`data.seq_len` is not set, so rows have %s tokens.", f"{seq_len:,}")
    return revalidate(config, seq_len=seq_len)


def _with_kept_chunks(config: RunConfig, continued: RunConfig) -> RunConfig:
    """Replace `training.chunk_length: auto` with the value of the run that goes on."""
    if config.training.chunk_length != "auto" or config.model.type != continued.model.type:
        return config
    training = config.training.model_copy(update={"chunk_length": continued.training.chunk_length})
    return config.model_copy(update={"training": training})


def _default_template(config: RunConfig, continued: RunConfig | None, progress: bool) -> str | None:
    """Return the World format for data with replies. A continued run has it if it began with it."""
    if config.data.tokenizer != WORLD or config.data.chat_template:
        return None
    if continued:
        return WORLD if continued.data.chat_template == WORLD else None
    is_sampled = config.objective.reads == "prompts"
    if (
        template := WORLD
        if is_sampled
        else default_template(build_reader(config, progress=progress), "train")
    ):
        log.info("`data.chat_template` is not set, so the examples are in RWKV's World format.")
    return template


def _parent_of(config: RunConfig) -> RunConfig | None:
    with suppress(InputError):  # Starting the branch reports it.
        if config.checkpoint.branch_from:
            return open_checkpoint(config.checkpoint.branch_from).config
    return None

"""`eval` without a metric: the loss of a saved model, or the metrics of a user's own."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from unified_trainer.config.data import PRETRAINED_SEQ_LEN, DataConfig
from unified_trainer.config.explain import explain
from unified_trainer.config.files import parse_config
from unified_trainer.config.record_fields import RecordFields
from unified_trainer.data.cached_records import as_source
from unified_trainer.data.corpus import is_image_folder, open_evaluation
from unified_trainer.data.default_template import default_template
from unified_trainer.data.packing.windows import Windows
from unified_trainer.data.reading import SourceReader
from unified_trainer.data.seq_len import choose_seq_len
from unified_trainer.evaluation.text import TextValidation
from unified_trainer.jobs.data.opening import open_data
from unified_trainer.jobs.engines import build_engine, custom_model_scope
from unified_trainer.jobs.model_loading import load_engine, open_for_command, tokenizer_of
from unified_trainer.model_io.loading import CheckpointModel, LoadOptions
from unified_trainer.model_io.prompting import chat_settings_of
from unified_trainer.model_io.restore import load_model
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.plugins.backends import choose_backend
from unified_trainer.utils.encoding import is_encoding
from unified_trainer.utils.errors import InputError, option_name, quoted

log = logging.getLogger(__name__)

_NOT_INHERITED = {"train", "validation_fraction", "cache_dir", "chosen_field", "rejected_field"}
"""The fields of a run's `data` that do not apply to another file."""
_LONGEST_EXAMPLE = 1 << 15
"""The tokens of the longest example that the default window grows for."""


def evaluate_loss(
    model: Path,
    data: Any,
    seq_len: int | None = None,
    batch_size: int | None = None,
    encoding: str | None = None,
    backend: str = "auto",
    ema: bool = False,
    options: LoadOptions | None = None,
    fields: Mapping[str, str] = {},
    precision: str = "fp32",
    progress: bool = True,
) -> dict[str, float]:
    """Score a text or records, or a user's model on its validation data.

    The default window depends only on the data and the model's context, so that a run, its export and its
    base can be compared. What else is not given is as in training.
    """
    saved = open_for_command(model, options)
    if saved.is_custom and saved.run:
        if precision != "fp32":
            raise InputError(
                f"{saved.path} holds your own model, which is scored as it trained. Leave out `--precision`."
            )
        given = {"validation": data, "seq_len": seq_len, "encoding": encoding, **fields}
        return _evaluate_custom(saved, given, batch_size, backend, ema, bool(options and options.trust_code))
    if data is None:
        raise InputError("`--data` is missing. Name the file to score, or give `--tasks`.")
    if (
        saved.config.type != "transformers"
        and not saved.run
        and isinstance(data, Path)
        and is_image_folder(data)
    ):
        log.info("%s has images, so Transformers builds the whole model.", data)
        saved = open_for_command(model, replace(options or LoadOptions(), in_transformers=True))
    run, config = saved.run, saved.config
    context = config.context_length
    if seq_len and config.context_length and seq_len > config.context_length:
        if not config.extrapolates:
            raise InputError(
                f"`--seq-len` is {seq_len}, but the model has {context} positions. Use {context} or less."
            )
        message = "`--seq-len` is %d, beyond the %d positions that the model was made for."
        log.warning(message, seq_len, context)
    if encoding and encoding != "raw" and not is_encoding(encoding):
        raise InputError(f"`--encoding` is {encoding!r}. Give `raw` or an encoding, such as cp1252.")
    reader = SourceReader(
        _data_settings(saved, data, fields, encoding),
        tokenizer_of(saved),
        run.seed if run else 0,
        progress=progress,
        encoding_field="--encoding",
        model_folder=(lambda: saved.folder) if config.type == "transformers" else None,
        vocab_size=config.vocab_size,
    )
    knows_replies = isinstance(saved, CheckpointModel) and saved.checkpoint.manifest.has_replies
    if not (reader.config.chat_template or knows_replies):
        template = default_template(reader, "validation")
        reader = replace(reader, config=reader.config.model_copy(update={"chat_template": template}))
    try:
        seq_len = seq_len or choose_seq_len(reader, context, _LONGEST_EXAMPLE)
        reader = replace(reader, config=reader.config.model_copy(update={"seq_len": seq_len}))
        sources = open_evaluation(reader, reader.config.sources("validation"), "data.validation")
    except InputError as error:
        raise InputError(_with_option_names(str(error))) from None
    log.info("Scoring in windows of %d tokens. `--seq-len` sets another length.", seq_len)
    for rows in (source.rows for source in sources if isinstance(source.rows, Windows)):
        rows.seq_len = min(seq_len, len(rows.tokens))  # A short text needs no long row.
    if batch_size is None:  # As many tokens at a time as the run had, at most
        tokens = run.training.rows_at_a_time * min(run.data.seq_len, seq_len) if run else 0
        batch_size = max(1, tokens // seq_len)
    validation = TextValidation(sources, batch_size, reader.tokenizer)
    metrics = validation.metrics(load_engine(saved, backend, ema=ema, precision=precision))
    return {**metrics, "tokens": validation.windows.counts.targets}


def _data_settings(
    saved: SavedModel, data: Any, given: Mapping[str, str], encoding: str | None
) -> DataConfig:
    """Return the `data` section that reads a file as the model's training data was read."""
    trained = saved.run.data if saved.run else chat_settings_of(saved)
    settings = trained.model_dump(exclude=_NOT_INHERITED)
    if len(trained_fields := {trained.record_fields(x) for x in trained.sources("train")}) == 1:
        settings |= trained_fields.pop()._asdict()
    has_response = settings["response_field"] or settings["response_template"]
    is_half = bool(settings["prompt_field"] or settings["prompt_template"]) != bool(has_response)
    if is_half or given.keys() & RecordFields._fields:  # DPO and GRPO may name one side alone.
        settings |= RecordFields()._asdict()
    settings |= {**given, "validation": None, "encoding": encoding or trained.encoding}
    try:
        config = DataConfig.model_validate(settings | {"seq_len": PRETRAINED_SEQ_LEN})
    except ValidationError as error:
        raise InputError(explain(error, "The fields")) from None
    return config.model_copy(update={"validation": as_source(data, "data", config)})


def _with_option_names(message: str) -> str:
    """Name the command's options where a message names a config's fields."""
    message = message.replace("`data.validation`", "`--data`").replace("`data.drop=", "`--drop ")
    for name in ("seq_len", *RecordFields._fields):
        message = message.replace(f"`data.{name}`", f"`{option_name(name)}`")
    return message


def _evaluate_custom(
    saved: SavedModel, data: dict[str, Any], batch_size: int | None, backend: str, ema: bool, trust_code: bool
) -> dict[str, float]:
    assert saved.run is not None and saved.run.model.type == "custom"
    ports = saved.run.model.custom
    if not trust_code:
        code = [getattr(ports, name).model for name in ports.backends]
        raise InputError(
            f"{saved.path} names code, such as {quoted(code)}, and scoring it would import and run that. If "
            "you trust whoever made it, pass `--trust-code`."
        )
    values = saved.run.model_dump()
    data = {name: value for name, value in data.items() if value is not None}
    if data and ports.brings_data:
        raise InputError(
            f"{saved.path} has a data function, so leave out `--data`, `--seq-len` and `--encoding`."
        )
    if "validation" in data:  # The training text need not be here.
        path = as_source(data["validation"], "data", saved.run.data)
        data |= {"train": path, "validation": path, "validation_fraction": None}
    values["data"] |= data
    if batch_size:
        values["training"] |= {"batch_size": batch_size, "micro_batch_size": None}
    config = parse_config(values, str(saved.path))
    chosen = choose_backend(backend, config.backend, config.model)
    with custom_model_scope(config, chosen) as custom_model:
        validation = open_data(config, custom_model).validation
        if validation is None:
            fix = "" if ports.brings_data else " Name `--data`."
            raise InputError(f"{saved.path} has no validation data.{fix}")
        engine = build_engine(config, chosen, custom_model)
        load_model(engine, saved, ema=ema)
        return validation.metrics(engine, 0)

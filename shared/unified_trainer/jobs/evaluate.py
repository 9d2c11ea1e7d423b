"""Evaluating a saved model. It runs in fp32, however it was trained."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from unified_trainer.backends import choose_backend
from unified_trainer.checkpoint.model import SavedModel
from unified_trainer.checkpoint.pretrained import SEQ_LEN
from unified_trainer.checkpoint.restore import load_model
from unified_trainer.checkpoint.saved_model import Opening
from unified_trainer.config.data import DataConfig, SourceConfig
from unified_trainer.config.explain import explain
from unified_trainer.config.files import parse_config
from unified_trainer.data.corpus import TextValidation, open_evaluation
from unified_trainer.data.reading import Reader
from unified_trainer.data.sources import open_data
from unified_trainer.data.windows import Windows
from unified_trainer.decoding import is_encoding
from unified_trainer.errors import InputError, listed
from unified_trainer.jobs.opening import load_engine, open_for_command, tokenizer_of
from unified_trainer.jobs.prepare import build_engine, users_code

log = logging.getLogger(__name__)


def evaluate(
    model: Path,
    data: Path | None,
    *,
    seq_len: int | None = None,
    batch_size: int | None = None,
    encoding: str | None = None,
    backend: str = "auto",
    ema: bool = False,
    how: Opening | None = None,
    fields: Mapping[str, str] = {},
) -> dict[str, float]:
    """Score a text or records, or a user's model on its validation data.

    What is not given is as in training.
    """
    saved = open_for_command(model, how)
    if saved.is_custom and saved.run:
        given = {"validation": data, "seq_len": seq_len, "encoding": encoding, **fields}
        return _evaluate_custom(
            saved, given, batch_size, backend, ema=ema, trust_code=bool(how and how.trust_code)
        )
    run, config = saved.run, saved.config
    if data is None:
        raise InputError("`--data` is missing. Name the file to score.")
    seq_len = seq_len or (run.data.seq_len if run else min(SEQ_LEN, config.context_length or SEQ_LEN))
    if config.context_length is not None and seq_len > (context := config.context_length):
        if not config.extrapolates:
            raise InputError(
                f"`--seq-len` is {seq_len}, but the model has {context} positions. Use {context} or less."
            )
        log.warning(
            "`--seq-len` is %d, beyond the %d positions that the model was made for.", seq_len, context
        )
    if encoding and encoding != "raw" and not is_encoding(encoding):
        raise InputError(f"`--encoding` is {encoding!r}. Give `raw` or an encoding, such as cp1252.")
    settings = (run.data if run else DataConfig()).model_dump(
        exclude={"train", "validation", "validation_fraction"}
    )
    own_fields = {source.content_field for source in run.data.sources("train")} if run else set()
    if not fields and len(own_fields) == 1 and (name := own_fields.pop()):
        fields = {"content_field": name}
    if fields:
        settings |= DataConfig().model_dump(
            include={"content_field", "prompt_field", "response_field"}
        ) | dict(fields)
    settings |= {"seq_len": seq_len, "encoding": encoding or settings["encoding"], "cache_dir": None}
    try:
        own = DataConfig.model_validate(settings)
    except ValidationError as error:
        raise InputError(explain(error, "The fields")) from None
    reader = Reader(
        own,
        tokenizer_of(saved),
        run.seed if run else 0,
        progress=True,
        encoding_field="--encoding",
        model_folder=(lambda: saved.folder) if config.type == "transformers" else None,
    )
    parts = open_evaluation(reader, [SourceConfig(path=data)], "--data")
    for rows in (part.rows for part in parts if isinstance(part.rows, Windows)):
        rows.seq_len = min(seq_len, len(rows.tokens))  # A short text needs no long row.
    validation = TextValidation(
        parts, batch_size or (run.training.rows_at_a_time if run else 1), reader.tokenizer
    )
    return {
        **validation.metrics(load_engine(saved, backend, ema=ema)),
        "tokens": validation.windows.counts.targets,
    }


def _evaluate_custom(
    saved: SavedModel,
    data: dict[str, Any],
    batch_size: int | None,
    backend: str,
    *,
    ema: bool,
    trust_code: bool,
) -> dict[str, float]:
    assert saved.run is not None and saved.run.model.type == "custom"
    ports = saved.run.model.custom
    if not trust_code:
        code = [getattr(ports, name).model for name in ports.backends]
        raise InputError(
            f"{saved.path} names code, such as {listed(code)}, and scoring it would import and run that. If "
            "you trust whoever made it, pass `--trust-code`."
        )
    values, data = saved.run.model_dump(), {name: value for name, value in data.items() if value is not None}
    if data and ports.brings_data:
        raise InputError(
            f"{saved.path} has a data function, so leave out `--data`, `--seq-len` and `--encoding`."
        )
    if "validation" in data:  # The training text need not be here.
        data |= {"train": data["validation"], "validation_fraction": None}
    values["data"] |= data
    if batch_size:
        values["training"] |= {"batch_size": batch_size, "micro_batch_size": None}
    config = parse_config(values, str(saved.path), resolved=True)
    chosen = choose_backend(backend, config.backend, config.model)
    with users_code(config, chosen) as port:
        if (validation := open_data(config, port).validation) is None:
            raise InputError(
                f"{saved.path} has no validation data." + " Name `--data`." * (not ports.brings_data)
            )
        engine = build_engine(config, chosen, port)
        load_model(engine, saved, ema=ema)
        return validation.metrics(engine, 0)

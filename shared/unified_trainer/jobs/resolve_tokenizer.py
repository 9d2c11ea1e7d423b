"""Fills in what follows from `data.tokenizer`, before a config is checked."""

import datetime
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from unified_trainer.checkpoint.locate import open_checkpoint
from unified_trainer.data.portable import INHERITED_SETTINGS, RECORD_FIELDS, is_portable, stored_settings
from unified_trainer.data.tokenizing.loading import load_tokenizer
from unified_trainer.schema.section import refuse
from unified_trainer.schema.types import as_user_path
from unified_trainer.utils.errors import InputError


def resolve_tokenizer(values: Mapping[str, Any], *, has_vocabulary: bool) -> dict[str, Any]:
    """The raw values of a config, with the vocabulary's size, a store's settings and a template's date."""
    data, model = dict(values["data"]), dict(values["model"])
    if isinstance(train := data.get("train"), str | Path) and is_portable(store := as_user_path(Path(train))):
        # Not the tokenizer, since whoever made the store does not choose what is downloaded.
        taken = (*INHERITED_SETTINGS, *(() if data.keys() & RECORD_FIELDS else RECORD_FIELDS))
        with suppress(InputError):  # Opening the data reports it.
            data = {
                name: value
                for name, value in stored_settings(store).items()
                if name in taken and name != "tokenizer"
            } | data
    name, near = data.get("tokenizer", "bytes"), list(_near(values))
    template: Any = data.get("chat_template")
    if isinstance(name, str) and name not in ("", "bytes", "rwkv_world"):
        try:
            tokenizer = load_tokenizer(name, near)
        except InputError as error:
            raise refuse("data.tokenizer", f"cannot be used. {error}") from None
        template = template or "".join([tokenizer.chat_template or "", tokenizer.tool_template or ""])
        size = model.get("vocab_size") or tokenizer.size
        # A pretrained model may lack a few added tokens of its tokenizer, as Gemma 3 1B does.
        needed = tokenizer.size_without_added if model.get("pretrained") else tokenizer.size
        is_too_large = has_vocabulary and isinstance(size, int) and size < needed
        if is_too_large and (pretrained := model.get("pretrained")):
            problem = (
                f"is {name}, which does not fit {pretrained}: it has {tokenizer.size:,} ids, and the model"
            )
            raise refuse(
                "data.tokenizer", f"{problem} {size:,}. Name the tokenizer that the model was made with."
            )
        if is_too_large:
            raise refuse(
                "model.vocab_size",
                f"is {size}, but `{name}` has {tokenizer.size} ids. Remove it, or raise it.",
            )
        model |= {"vocab_size": size} if has_vocabulary else {}
    if isinstance(template, str) and "strftime_now" in template and data.get("chat_date") is None:
        data["chat_date"] = next(filter(None, map(_date_of, near)), datetime.date.today())
    return {**values, "data": data, "model": model}


def _near(values: Mapping[str, Any]) -> Iterator[Path]:
    """The run itself, what it starts from, and its data."""
    sources, checkpoint = values["data"].get("train"), values.get("checkpoint")
    places = [
        values.get("output_dir"),
        checkpoint.get("branch_from") if isinstance(checkpoint, Mapping) else None,
    ]
    for place in [
        *places,
        values["model"].get("pretrained"),
        *(sources if isinstance(sources, list | tuple) else [sources]),
    ]:
        if isinstance(path := place.get("path") if isinstance(place, Mapping) else place, str | Path):
            yield as_user_path(Path(path))


def _date_of(place: Path) -> Any:
    with suppress(InputError, OSError):
        return (
            stored_settings(place)["chat_date"]
            if is_portable(place)
            else open_checkpoint(place).config.data.chat_date
        )
    return None

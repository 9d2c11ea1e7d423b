"""The text files that a checkpoint keeps beside its tensors."""

from contextlib import suppress

from unified_trainer.checkpoint.model import GENERATION_CONFIG
from unified_trainer.config.schema import RunConfig
from unified_trainer.data.sources import RunData
from unified_trainer.data.turns import Turns, stop_ids, with_stop_ids
from unified_trainer.errors import InputError


def texts_of(data: RunData, config: RunConfig, generation_config: str | None) -> dict[str, str]:
    """Return the files of the tokenizer, the chat template and the stop tokens, by name."""
    if data.tokenizer is None:
        return {}
    texts, turns = (
        data.tokenizer.files(getattr(config.model, "context_length", None)),
        Turns(data.tokenizer, config.data),
    )
    ends: list[object] = [data.tokenizer.end_of_document]
    if turns.template:
        texts["chat_template.jinja"] = turns.template
        with suppress(InputError):  # A template may insist on what only real messages have.
            ends += [turns.end] if data.has_replies else []
    if stop_ids(generation_config, *ends):
        texts[GENERATION_CONFIG] = with_stop_ids(generation_config, *ends)
    return texts

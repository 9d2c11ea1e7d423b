"""The chat and the text on which an export is checked, and the run's own ids and stop tokens for them."""

import datetime
import random
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from unified_trainer.data.chats.formatter import CHAT_TEMPLATES, ChatFormatter
from unified_trainer.data.chats.replies import stop_ids
from unified_trainer.data.tokenizing.rwkv_world import WorldTokenizer
from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.model_io.consumer import Questions
from unified_trainer.model_io.prompting import chat_settings_of
from unified_trainer.model_io.saved_model import GENERATION_CONFIG, SavedModel
from unified_trainer.models import TextModelConfig
from unified_trainer.models.family import DecoderConfig
from unified_trainer.utils.errors import InputError

TEXT = """\
The ferry left the north pier at a quarter past six, with eleven passengers and a van full of bread.
Its captain, Marta Olsen, had made the crossing more than nine thousand times.
She knew that the tide would turn before they reached the lighthouse, and kept close to the shore.
On the island, the school opens only when the boat has come in, because the teacher lives on the mainland.
A bridge has been planned three times, and each time the islanders have voted against it.
Some of them fear the traffic, and others simply like to know who is coming.
In winter the harbour sometimes freezes, and the mail is then brought over by helicopter.
Salt water freezes at a lower temperature than fresh water, so this happens only in the coldest years.
The engine burns about 40 litres of diesel an hour, which is the largest cost after wages.
An electric boat would be cheaper to run, but the cable to the island is too thin to charge it.
"Why not charge it on the other side?" asked one of the children, and nobody had a good answer.
The council has now asked an engineer to measure the route and to write a report by the end of May.
If the numbers are right, the old ferry will be sold, and the new one will carry the same name.
Until then, tickets cost four euros for adults, while bicycles and dogs travel free.
"""
_UNTIDY = "  It's 12345.67,\tisn't it?!  I'LL   say \"naïve café\" \\ 東京 🙂\r\n\n\n    if x<=3: f(x_1)  \n"
_CHAT = (
    {"role": "system", "content": "Answer briefly.\n"},
    {"role": "user", "content": _UNTIDY},
    {"role": "assistant", "content": " Yes, it is. "},
    {"role": "user", "content": "And when does the ferry leave?"},
)
_TOKENS, _BEYOND_THE_WINDOW, _WIDEST_WINDOW = 384, 128, 4096
_THINKING = "enable_thinking"


def questions_for(saved: SavedModel, tokenizer: Tokenizer) -> tuple[Questions, list[int]]:
    """Return the questions, and the ids that the run gives the chat or the untidy text."""
    settings = chat_settings_of(saved)
    turns = ChatFormatter(tokenizer, settings)
    template = None if saved.config.export_format == "rwkv" else turns.template  # Its files hold none.
    if template:
        messages, variables, prompt = _chat(template, tokenizer, settings.chat_template_kwargs)
        ids = tokenizer.encode_chat(prompt)
    else:
        messages, variables = [], {}
        ids = plain_ids(_UNTIDY, tokenizer)
    end = turns.end if template else None
    stops = frozenset(stop_ids(saved.texts().get(GENERATION_CONFIG), tokenizer.end_of_document, end))
    text = _long_text(tokenizer, _length(saved.config))
    is_world = isinstance(tokenizer, WorldTokenizer)
    return Questions(messages, variables, _UNTIDY, text, plain_ids(text, tokenizer), stops, is_world), ids


def plain_ids(text: str, tokenizer: Tokenizer) -> list[int]:
    return [*tokenizer.beginning, *tokenizer.encode_texts([text])[0].tolist()]


def _chat(
    template: str, tokenizer: Tokenizer, variables: Mapping[str, Any]
) -> tuple[list[dict[str, Any]], dict[str, Any], str]:
    """Return as much of the chat as the template takes, its variables, and the prompt. The date is today."""

    def render(messages: list[dict[str, Any]], values: Mapping[str, Any]) -> str:
        plugin, today = CHAT_TEMPLATES.load("A chat template"), datetime.date.today()
        return plugin.renderer(template, {**tokenizer.special_tokens, **values}, today)(messages, True)

    for start in (0, 1, -1):
        with suppress(InputError):
            prompt = render(messages := list(_CHAT[start:]), variables)
            if _THINKING not in variables:  # llama.cpp and mlx-lm turn it on unless they are told not to.
                off, on = ({**variables, _THINKING: value} for value in (False, True))
                variables = off if render(messages, off) == prompt != render(messages, on) else variables
            return messages, dict(variables), prompt
    raise InputError("`--verify` needs a chat, but the template takes not even one message of a user.")


def _length(model: TextModelConfig) -> int:
    """Return the number of tokens to score: enough to leave the model's sliding window behind."""
    blocks = model.architecture().blocks if isinstance(model, DecoderConfig) else ()
    windows = {getattr(block.mixer, "window", None) or 0 for block in blocks}
    length = max([_TOKENS, *(size + _BEYOND_THE_WINDOW for size in windows if size <= _WIDEST_WINDOW)])
    return min(length, model.context_length or length)


def _long_text(tokenizer: Tokenizer, length: int) -> str:
    """Return a text of at most `length` tokens. Its sentences return, which makes a model look far back."""
    sentences, order, text = TEXT.splitlines(keepends=True), random.Random(0), TEXT
    while len(ids := plain_ids(text, tokenizer)) < length:
        text += "".join(order.sample(sentences, len(sentences)))
    text = text[: len(tokenizer.decode(ids[len(tokenizer.beginning) : length]))]
    while len(plain_ids(text, tokenizer)) > length:
        text = text[:-1]
    return text

"""Builds the prompt that a model's training showed, from a text or from a record."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from unified_trainer.config.record_fields import RecordFields, split_template
from unified_trainer.data.chats.formatter import ChatFormatter, render_without_template
from unified_trainer.data.chats.guard import Unrenderable
from unified_trainer.data.chats.messages import SYSTEM_ROLES, Conversation, Message
from unified_trainer.data.chats.replies import stop_ids
from unified_trainer.data.findings import Findings
from unified_trainer.data.layouts import CHATS, OPTIONAL_COLUMNS, LayoutReader, is_chat
from unified_trainer.data.readers.base import matching_names
from unified_trainer.data.readers.records import Record, make_record
from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.engine.decoder import NewDecoder
from unified_trainer.generation.batching import BATCH_SIZE, BatchGenerator
from unified_trainer.generation.sampling import Draw, Sampler
from unified_trainer.generation.stops import Ending
from unified_trainer.utils.errors import InputError, quoted

log = logging.getLogger(__name__)

_SOME_REPLY: Message = {"role": "assistant", "content": "?"}


class Prompt(NamedTuple):
    text: str
    """All that the model is shown, templates included."""
    tokens: list[int]


@dataclass(frozen=True)
class Prompter:
    """How one model is asked, and where its answers end."""

    tokenizer: Tokenizer
    vocab_size: int
    """The number of ids that both the model and the tokenizer have."""
    context: int | None
    turns: ChatFormatter | None = None
    """Applies the chat template. Without one, the model goes on from the prompt."""
    system: str | None = None
    """The system message of a conversation that has none."""
    template: str | None = None
    """The run's `data.prompt_template`."""
    trained_field: str | None = None
    """The run's `data.prompt_field`."""
    generation_config: str | None = None

    def generator(
        self, new_decoder: NewDecoder, sampler: Sampler, batch_size: int = BATCH_SIZE
    ) -> BatchGenerator:
        draw = Draw(sampler, self.vocab_size)
        return BatchGenerator(new_decoder, draw, self.tokenizer.pieces, self.context, batch_size)

    def ending(self, stops: Sequence[str] = ()) -> Ending:
        """Return the model's own stops, and these strings. One that spells a special token stands for it."""
        if "" in stops:
            raise InputError("A stop string is empty. Give some text, or leave it out.")
        end = self.turns.end if self.turns else ""
        special = (token for token in map(self.tokenizer.id_of, stops) if token in self.tokenizer.special_ids)
        ids = stop_ids(self.generation_config, self.tokenizer.end_of_document, end, *special)
        return Ending(frozenset(ids), tuple(stops), end if isinstance(end, str) else "")

    def of_text(self, text: str) -> Prompt:
        try:
            return self._of_conversation(Conversation([{"role": "user", "content": self._in_template(text)}]))
        except Unrenderable as error:
            raise InputError(f"{error.problem}. Pass `--no-chat`, or change the messages.") from None

    def of_record(self, record: Record, field: str | None = None, option: str = "--prompt-field") -> Prompt:
        """Return the prompt of a whole record, which must fit the context. `option` names the field."""
        try:
            prompt = self._of_conversation(self.conversation(record, field, option)[0])
            if self.context and len(prompt.tokens) > self.context:
                raise InputError(
                    f"the prompt has {len(prompt.tokens):,} tokens, and the model sees only "
                    f"{self.context:,}. Shorten it."
                )
        except Unrenderable as error:
            raise InputError(f"{record.location}: {error.problem}. Change the messages.") from None
        except InputError as error:
            raise InputError(f"{record.location}: {error}") from None
        return prompt

    def prompt_fields(self, field: str | None = None) -> list[str]:
        """Return the columns in which a prompt is looked for, in order."""
        trained = [self.trained_field] if self.trained_field else self._template_columns
        return [field] if field else list(dict.fromkeys(["prompt", *CHATS, *trained]))

    def conversation(
        self, record: Record, field: str | None = None, option: str = "--prompt-field"
    ) -> tuple[Conversation, Message | None]:
        """Return what a record asks, read as in training, and any reply that its messages end with."""
        wanted, values = self.prompt_fields(field), record.values
        if not (found := matching_names(values, wanted, "the record")):
            names = f"`{field}`" if field else "`prompt` or `messages`"
            raise InputError(f"the record has no {names}, only {quoted(values)}. Name yours in `{option}`.")
        field = next((name for name in found if values[found[name]] not in (None, "", [])), next(iter(found)))
        needed = [name for name in self._template_columns if name not in OPTIONAL_COLUMNS]
        has_columns = len(matching_names(values, needed, "the record")) == len(needed)
        fills_template = has_columns and field in self._template_columns
        is_messages = is_chat(values[found[field]]) and field in CHATS
        if is_messages:
            named = RecordFields(content_field=field)
        elif fills_template:
            named = RecordFields(prompt_template=self.template, response_template="?")
        else:
            named = RecordFields(prompt_field=field, response_template="?")
        reader = LayoutReader(named, self.vocab_size, Findings())
        read = reader.read(
            make_record(values, [*reader.fields, *reader.side_fields], record.file, record.line)
        )
        assert isinstance(read, Conversation)
        messages = list(read.messages if is_messages else read.messages[:-1])
        reply = messages.pop() if messages and messages[-1]["role"] == "assistant" else None
        if not any(message["content"] for message in messages if message["role"] not in SYSTEM_ROLES):
            raise InputError(f"`{field}` is empty. Give a prompt, or remove the record.")
        if not (fills_template or is_chat(values[found[field]])):
            messages[-1] = messages[-1] | {"content": self._in_template(messages[-1]["content"])}
        return Conversation(messages, read.tools), reply

    def encode(self, text: str) -> list[int]:
        """Return the tokens of a prompt's text, which may go on with the start of an answer."""
        tokens = self.tokenizer.encode_chat(text) if self.turns else self._encode_plain(text)
        if max(tokens) >= self.vocab_size:
            unknown = self.tokenizer.decode([max(tokens)])
            raise InputError(f"The prompt has {unknown!r}, which the model lacks. Remove it.")
        return tokens

    def _of_conversation(self, asked: Conversation) -> Prompt:
        messages = [message | {"weight": 0} for message in asked.messages]
        if self.turns:
            if self.system and messages[0]["role"] not in SYSTEM_ROLES:
                messages.insert(0, {"role": "system", "content": self.system})
            text = self.turns.prompt_text(Conversation([*messages, _SOME_REPLY], asked.tools))
        else:
            [example] = render_without_template(Conversation([*messages, _SOME_REPLY], asked.tools))
            text = example.text.removesuffix(_SOME_REPLY["content"])
            text = self._without_reply_space(text) if self.template else text
        return Prompt(text, self.encode(text))

    @cached_property
    def _template_columns(self) -> list[str]:
        return list(dict.fromkeys(name for _, name in split_template(self.template or "") if name))

    def _in_template(self, text: str) -> str:
        """Put a text into `data.prompt_template`, unless it has that form already."""
        if not self.template:
            return text
        fields, columns = split_template(self.template), self._template_columns
        start, end = fields[0][0], "" if fields[-1][1] else fields[-1][0]
        if (start or end) and text.startswith(start) and text.rstrip().endswith(end.rstrip()):
            return text.rstrip() + end[len(end.rstrip()) :] if end else text
        if set(columns[1:]) - set(OPTIONAL_COLUMNS):
            self._warn_of_template()
            return text
        return "".join(literal + (text if name == columns[0] else "") for literal, name in fields)

    @cached_property
    def _warn_of_template(self) -> Callable[[], None]:
        """Warns the first time that it is called."""
        message = "The model was trained on prompts of the form %r. Write yours so."
        return cache(lambda: log.warning(message, self.template))

    def _without_reply_space(self, text: str) -> str:
        """Remove a space at the end if it belongs to the next word's token, as it did in training."""
        if not text.endswith(" "):
            return text
        alone, followed = (self._encode_plain(text + word) for word in ("", "a"))
        return text if followed[: len(alone)] == alone else text[:-1]

    def _encode_plain(self, text: str) -> list[int]:
        tokenizer = self.tokenizer
        chunks = tokenizer.encode(np.frombuffer(text.encode(errors="surrogateescape"), np.uint8))
        if tokens := [*tokenizer.beginning, *(token for chunk in chunks for token in chunk.tolist())]:
            return tokens
        if tokenizer.end_of_document is None:
            raise InputError(
                "`--prompt` is empty, and the byte tokenizer has no start token. Give some text."
            )
        return [tokenizer.end_of_document]

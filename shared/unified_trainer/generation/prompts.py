"""Builds the prompt that a model's training showed, from a text or from a record."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from unified_trainer.data.chats.formatter import ChatFormatter, render_without_template
from unified_trainer.data.chats.guard import Unrenderable
from unified_trainer.data.chats.messages import SYSTEM_ROLES, Conversation, Message
from unified_trainer.data.chats.replies import stop_ids
from unified_trainer.data.readers.records import Record
from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.engine.decoder import NewDecoder
from unified_trainer.generation.batching import BATCH_SIZE, BatchGenerator
from unified_trainer.generation.records import Asked, PromptReader
from unified_trainer.generation.sampling import Draw, Sampler
from unified_trainer.generation.stops import Ending
from unified_trainer.utils.errors import InputError, prefix_errors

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
    reader: PromptReader = field(default_factory=PromptReader)
    """Knows the fields and the `data.prompt_template` of the training."""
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
        end, lead = (self.turns.end, self.turns.lead) if self.turns else ("", "")
        special = (token for token in map(self.tokenizer.id_of, stops) if token in self.tokenizer.special_ids)
        ids = stop_ids(self.generation_config, self.tokenizer.end_of_document, end, *special)
        return Ending(frozenset(ids), tuple(stops), end if isinstance(end, str) else "", lead)

    def with_field(self, name: str | None, option: str = "--prompt-field") -> "Prompter":
        """Return a prompter that takes each record's prompt from this field. None looks for it."""
        return replace(self, reader=replace(self.reader, field=name, option=option))

    def of_text(self, text: str) -> Prompt:
        turn = {"role": "user", "content": self.reader.in_template(text)}
        try:
            return self._of_conversation(Conversation([turn]))
        except Unrenderable as error:
            raise InputError(f"{error.problem}. Pass `--no-chat`, or change the messages.") from None

    def warn_if_cut(self, prompt: Prompt, name: str) -> None:
        """Warn of a prompt that is longer than the context. `name` is what the user calls it."""
        if self.context and len(prompt.tokens) > self.context:
            message = "%s has %d tokens, and the model sees only the last %d."
            log.warning(message, name, len(prompt.tokens), self.context)

    def of_record(self, record: Record) -> tuple[Prompt, Asked]:
        """Return the prompt of a whole record, which must fit the context, and what it was made from."""
        with prefix_errors(record.location):
            asked = self.reader.read(record)
            try:
                prompt = self._of_conversation(asked.conversation)
            except Unrenderable as error:
                raise InputError(f"{error.problem}. Change the messages.") from None
            if self.context and len(prompt.tokens) > self.context:
                raise InputError(
                    f"the prompt has {len(prompt.tokens):,} tokens, and the model sees only "
                    f"{self.context:,}. Shorten it."
                )
        return prompt, asked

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
            text = self._without_reply_space(text) if self.reader.trained.prompt_template else text
        return Prompt(text, self.encode(text))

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

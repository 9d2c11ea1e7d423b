"""`generate`: samples a saved model. It runs in fp32, however it was trained."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from unified_trainer.config.record_fields import split_template
from unified_trainer.data.chats.formatter import ChatFormatter
from unified_trainer.data.chats.replies import stop_ids
from unified_trainer.data.layouts import OPTIONAL_COLUMNS
from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.generation.decoding import Sampler, generate_tokens, stream_text, until_stop_string
from unified_trainer.jobs.model_loading import load_engine, open_for_command, tokenizer_of
from unified_trainer.model_io.loading import CheckpointModel, LoadOptions
from unified_trainer.model_io.prompting import chat_settings_of, prompt_template_of, system_prompt_of
from unified_trainer.model_io.saved_model import GENERATION_CONFIG, SavedModel
from unified_trainer.utils.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sample:
    """The text that follows a prompt, in chunks that are computed as they are asked for."""

    chunks: Iterator[str]
    is_reply: bool
    prompt: str = ""
    """The prompt, within the run's `data.prompt_template` if it has one."""

    def __iter__(self) -> Iterator[str]:
        return self.chunks


def generate(
    model: Path,
    prompt: str,
    max_tokens: int,
    temperature: float,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    chat: bool | None = None,
    system: str | None = None,
    backend: str = "auto",
    ema: bool = False,
    options: LoadOptions | None = None,
) -> Sample:
    """Start a sample from a saved model. Bad input is refused before the first chunk is asked for."""
    sampler = Sampler(temperature, np.random.default_rng(seed), top_k, top_p)
    saved = open_for_command(model, options)
    context, tokenizer = saved.config.context_length, tokenizer_of(saved)
    turns = ChatFormatter(tokenizer, chat_settings_of(saved))
    template = None if chat is False else prompt_template_of(saved)
    if template:
        prompt = _apply_template(prompt, template)
    if is_reply := _uses_chat(saved, turns, chat, system):
        system = system_prompt_of(saved) if system is None else system or None
        tokens, end = turns.prompt_tokens(prompt, system), turns.end
    else:
        prompt = _strip_reply_space(prompt, tokenizer) if template else prompt
        tokens, end = _encode(prompt, tokenizer), ""
    id_count = min(tokenizer.size, saved.config.vocab_size or tokenizer.size)
    if max(tokens) >= id_count:
        unknown = tokenizer.decode([max(tokens)])
        raise InputError(f"`--prompt` has {unknown!r}, which the model lacks. Remove it.")
    if context and len(tokens) > context:
        log.warning("The prompt has %d tokens, and the model sees only the last %d.", len(tokens), context)
    stops = stop_ids(saved.texts().get(GENERATION_CONFIG), tokenizer.end_of_document, end)
    engine = load_engine(saved, backend, ema=ema)
    sampled = generate_tokens(engine, tokens, context, max_tokens, sampler, id_count)
    text = stream_text(sampled, tokenizer, stops)
    return Sample(until_stop_string(end, text) if isinstance(end, str) and end else text, is_reply, prompt)


def _apply_template(prompt: str, template: str) -> str:
    """Put a prompt into `data.prompt_template`, unless it has that form already."""
    fields = split_template(template)
    start, end = fields[0][0], "" if fields[-1][1] else fields[-1][0]
    if (start or end) and prompt.startswith(start) and prompt.rstrip().endswith(end.rstrip()):
        return prompt.rstrip() + end[len(end.rstrip()) :] if end else prompt
    columns = list(dict.fromkeys(name for _, name in fields if name))
    if set(columns[1:]) - set(OPTIONAL_COLUMNS):
        log.warning("The model was trained on prompts of the form %r. Write yours so.", template)
        return prompt
    return "".join(literal + (prompt if name == columns[0] else "") for literal, name in fields)


def _strip_reply_space(prompt: str, tokenizer: Tokenizer) -> str:
    """Remove a space at the end if it belongs to the next word's token, as it did in training."""
    if not prompt.endswith(" "):
        return prompt
    alone, followed = (_encode(prompt + word, tokenizer) for word in ("", "a"))
    return prompt if followed[: len(alone)] == alone else prompt[:-1]


def _uses_chat(saved: SavedModel, turns: ChatFormatter, chat: bool | None, system: str | None) -> bool:
    """Return whether to apply the chat template. Unasked, a model trained on plain text does not."""
    if chat is False and system is not None:
        raise InputError("`--system` is a part of the chat template. Leave out `--no-chat`.")
    if (chat or system is not None) and not turns.template:
        raise InputError(f"{saved.path} has no chat template. Leave out `--chat` and `--system`.")
    if chat is None and system is None and isinstance(saved, CheckpointModel) and saved.run:
        chat = saved.checkpoint.manifest.has_replies or saved.run.model.pretrained is not None
    return bool(turns.template) and chat is not False


def _encode(prompt: str, tokenizer: Tokenizer) -> list[int]:
    chunks = tokenizer.encode(np.frombuffer(prompt.encode(errors="surrogateescape"), np.uint8))
    if tokens := [*tokenizer.beginning, *(token for chunk in chunks for token in chunk.tolist())]:
        return tokens
    if tokenizer.end_of_document is None:
        raise InputError("`--prompt` is empty, and the byte tokenizer has no start token. Give some text.")
    return [tokenizer.end_of_document]

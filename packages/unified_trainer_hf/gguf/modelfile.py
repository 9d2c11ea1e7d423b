"""Writes the Modelfile with which Ollama takes a GGUF file.

Ollama's templates are Go's, so one is derived from the texts that the Jinja template puts around messages.
"""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gguf import Keys, TokenType

from unified_trainer.data.chats.messages import Message
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.gguf.tokenizer_kinds import BY_MERGES
from unified_trainer_hf.gguf.tokenizer_stops import stop_ids_of
from unified_trainer_hf.gguf.tokenizer_templates import sample

log = logging.getLogger("unified_trainer.hf")

_KEY = Keys.Tokenizer
_MARK = "\ue000"
_TEXTS = ("Be brief.", 'Say "a" & <b>.', "{{ c }}\n\nd", "é 1", "- e\n- f", "g?", "H", "i's")
"""Messages on which a derived template is checked. The first is the system's."""

Prompt = Callable[[Sequence[Message]], str | None]


class _Frame(NamedTuple):
    """The texts of a prompt that surround its messages."""

    start: str
    """What comes before the user's first message if there is no system prompt."""
    before_system: str
    after_system: str
    before_reply: str
    after_reply: str
    end: str

    def around(self, chat: Sequence[Message]) -> str:
        """Return the prompt that `in_go` gives for a chat whose turns alternate."""
        text = self.before_system if chat[0]["role"] == "system" else self.start
        after = {"system": self.after_system, "user": self.before_reply, "assistant": self.after_reply}
        text += "".join(message["content"] + after[message["role"]] for message in chat[:-1])
        return text + chat[-1]["content"] + self.end

    def in_go(self, system: str | None) -> str:
        """Return the template, with a system prompt for chats that have none."""
        start = self.start if system is None else self.before_system + system + self.after_system
        actions = [
            "if .System",
            *(_go_string(self.before_system), ".System", _go_string(self.after_system)),
            *("else", _go_string(start), "end"),
            '$last := "none"',
            "range .Messages",
            'if eq .Role "user"',
            *('if eq $last "assistant"', _go_string(self.after_reply), "end"),
            *(".Content", "$last = .Role"),
            'else if eq .Role "assistant"',
            *('if eq $last "user"', _go_string(self.before_reply), "end"),
            *(".Content", "$last = .Role"),
            *("end", "end"),
            *('if eq $last "user"', _go_string(self.end), "end"),
        ]
        lines, depth = [], 0
        for action in actions:
            depth -= action.startswith(("else", "end"))
            lines.append(f"{'  ' * depth}{{{{- {action} -}}}}")
            depth += action.startswith(("if ", "else", "range "))
        return "\n".join(lines)


def modelfile(
    gguf_name: str, metadata: Mapping[str, Any], *, system: str | None, base: str | None = None
) -> str:
    """Return the Modelfile that lies beside this file. With a `base`, the file is an adapter for that."""
    file = _name(f"./{gguf_name}")
    lines = [f"FROM {file}"] if base is None else [f"FROM {_name(base)}", f"ADAPTER {file}"]
    tokens, types = metadata.get(_KEY.LIST), metadata.get(_KEY.TOKEN_TYPE)
    for stop in stop_ids_of(metadata):
        # A stop token ends a reply by its id as well. The name of a plain one is not the text that it prints.
        if tokens and types and types[stop] != TokenType.NORMAL and (text := _quoted(tokens[stop])):
            lines.append(f"PARAMETER stop {text}")
    quoted_system = _quoted(system) if system else None
    if quoted_system:
        lines.append(f"SYSTEM {quoted_system}")
    in_template = system if system and not quoted_system else None
    template, frame = metadata.get(_KEY.CHAT_TEMPLATE), None
    if template and (frame := _frame(prompt := _prompter(template, metadata))):
        lines.append("# This template shows system, user and assistant messages, and no tools.")
        if prompt(padded := _chat([" a "], None)) != frame.around(padded):
            lines.append("# The model's own template trims white space around messages, which Go's cannot.")
        lines.append(f'TEMPLATE """{frame.in_go(in_template)}"""')
    elif template:
        lines.append(_left_out("TEMPLATE", "none in Go's syntax was found that equals the model's own"))
    if in_template and not frame:
        lines.append(_left_out("SYSTEM", "the system prompt has characters that a Modelfile cannot hold"))
    return "\n".join(lines) + "\n"


def _left_out(instruction: str, reason: str) -> str:
    sentences = f"has no {instruction}, since {reason}. Add one before you chat with it in Ollama."
    log.warning("The Modelfile %s", sentences)
    return f"# This file {sentences}"


def _prompter(template: str, metadata: Mapping[str, Any]) -> Prompt:
    """Return a function that gives a chat's prompt, without the BOS that Ollama adds."""
    keys = {"bos_token": _KEY.BOS_ID, "eos_token": _KEY.EOS_ID}
    variables = {name: metadata[_KEY.LIST][metadata[key]] for name, key in keys.items() if key in metadata}
    adds_bos = metadata.get(_KEY.ADD_BOS) or metadata.get(_KEY.MODEL) == BY_MERGES
    bos = variables.get("bos_token", "") if adds_bos else ""
    return lambda chat: (sample(template, variables, chat) or "").removeprefix(bos) or None


def _chat(texts: Sequence[str], system: str | None) -> list[Message]:
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def _frame(prompt: Prompt) -> _Frame | None:
    """Return the texts around the messages, if other chats have the same."""
    plain, with_system = ((prompt(_chat([_MARK] * 3, system)) or "").split(_MARK) for system in (None, _MARK))
    if (len(plain), len(with_system)) != (4, 5):
        return None
    frame = _Frame(plain[0], *with_system)
    chats = [_chat(_TEXTS[1 : 1 + count], system) for count in (1, 3, 5, 7) for system in (None, _TEXTS[0])]
    return frame if all(prompt(chat) == frame.around(chat) for chat in chats) else None


def _go_string(text: str) -> str:
    """Return a literal with no quote or line end within, so that it cannot end the Modelfile's value."""

    def escape(character: str) -> str:
        if character.isprintable() and character not in '"\\':
            return character
        code = ord(character)
        return "\\n" if character == "\n" else f"\\x{code:02x}" if code < 128 else f"\\U{code:08x}"

    return f'"{"".join(map(escape, text))}"'


def _quoted(text: str) -> str | None:
    """Return a value as a Modelfile spells it, if it can. It has no escapes, and drops unprintables."""
    if '"""' in text or not re.sub(r"[\n\t]", "", text).isprintable():
        return None
    return f'"""{text}"""' if '"' in text or "\n" in text else f'"{text}"'


def _name(name: str) -> str:
    if re.fullmatch(r"[\w./:@-]+", name):
        return name
    if not name.isprintable() or not (text := _quoted(name)):
        raise InputError(f"A Modelfile cannot hold the name {name!r}. Choose one without such characters.")
    return text

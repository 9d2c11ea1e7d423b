"""Chat templates in a GGUF file. It has no place for their variables, so a template sets these itself."""

import datetime
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gguf import Keys

from unified_trainer.data.chats.messages import Message
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.template import fix_date, renderer

_KEY = Keys.Tokenizer
_NAMED = _KEY.CHAT_TEMPLATE_N.format(name="")
_CHAT = [
    {"role": "user", "content": "One"},
    {"role": "assistant", "content": "Two"},
    {"role": "user", "content": "Three"},
]
_FROM_LLAMA_CPP = {"enable_thinking": True, "date_string": "1 Jan 2000", "datetime": "Jan 1 2000"}
"""The variables that llama.cpp always defines, while Transformers leaves them to the template."""
_UNDEFINED = "not_given"
_PIN = "{{% set {} = {} %}}{{# as trained #}}\n"
"""A line that sets a variable. It prints nothing, since the line end after a comment is trimmed."""
_PIN_PATTERN = re.compile(r"^\{% set (\w+) = (.*) %\}\{# as trained #\}$", re.MULTILINE)
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"})


def as_trained(template: str, special_tokens: Mapping[str, Any], prompting: Mapping[str, Any]) -> str:
    """Return a template that shows in llama.cpp what this one showed with the run's variables and date."""
    if date := prompting.get("chat_date"):
        template = fix_date(template, datetime.date.fromisoformat(date))
    given = prompting.get("chat_template_kwargs", {})
    variables = {**special_tokens, **given}
    pins = {name: _UNDEFINED for name in ("bos_token", "eos_token") if name not in variables}
    for name, value in _FROM_LLAMA_CPP.items():
        if name in template and sample(template, {name: value} | variables) != sample(template, variables):
            pins[name] = _UNDEFINED
    for name, value in variables.items():
        if name in given or name not in ("bos_token", "eos_token"):
            pins[name] = jinja_literal(value)
    used = [name for name in pins if name.isidentifier() and re.search(rf"\b{name}\b", template)]
    return "".join(_PIN.format(name, pins[name]) for name in used) + template


def sample(template: str, variables: Mapping[str, Any], chat: Sequence[Message] = _CHAT) -> str | None:
    """Return the prompt for a short chat, or None if the template refuses it."""
    try:
        return renderer(template, variables, None)(chat, True)
    except InputError:
        return None


def jinja_literal(value: Any) -> str:
    """Return a value of JSON as Jinja spells it."""
    if isinstance(value, Mapping):
        items = ", ".join(f"{jinja_literal(key)}: {jinja_literal(item)}" for key, item in value.items())
        return f"{{ {items} }}"
    if isinstance(value, float):  # llama.cpp refuses an exponent, as in 1e-05.
        return np.format_float_positional(value, trim="0")
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(jinja_literal, value))}]"
    return f'"{value.translate(_ESCAPES)}"' if isinstance(value, str) else str(value).lower()


def template_metadata(templates: Mapping[str, str]) -> dict[str, Any]:
    named = {name: text for name, text in templates.items() if name != "default"}
    metadata: dict[str, Any] = {_NAMED + name: text for name, text in named.items()}
    if named:
        metadata[_KEY.CHAT_TEMPLATES] = list(named)
    if "default" in templates:
        metadata[_KEY.CHAT_TEMPLATE] = templates["default"]
    return metadata


def templates_in(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Return a file's templates by name. What `as_trained` set becomes a default, which a run can change."""
    templates = {}
    for key, text in metadata.items():
        if key == _KEY.CHAT_TEMPLATE or key.startswith(_NAMED):
            if not isinstance(text, str):
                raise InputError(f"The GGUF file's `{key}` is no text. Fetch the file again.")
            name = key.removeprefix(_NAMED) if key.startswith(_NAMED) else "default"
            templates[name] = _PIN_PATTERN.sub(r"{% set \1 = \1 | default(\2) %}", text)
    return {name: text for name, text in templates.items() if text}

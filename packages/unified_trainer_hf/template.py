"""Renders a chat template in Transformers' sandbox, on a fixed date."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from unified_trainer.data.chats.messages import Message, Render
from unified_trainer.utils.errors import InputError

_PYTHON_ERRORS = (TypeError, ValueError, ArithmeticError, LookupError, AttributeError, RecursionError)
_FAILURES = (TemplateError, *_PYTHON_ERRORS)


@lru_cache(8)
def fix_date(template: str, date: datetime.date) -> str:
    """Replace each call of `strftime_now` by its result, since the sandbox takes no function from outside."""
    pattern = r"""strftime_now\(\s*(['"])(.*?)\1\s*\)"""
    # llama.cpp refuses a template with `\u` escapes.
    dated = re.sub(pattern, lambda call: json.dumps(date.strftime(call[2]), ensure_ascii=False), template)
    if re.search(r"strftime_now\s*\(", dated):
        raise InputError(
            "The chat template's date cannot be fixed. Give `strftime_now` its format as a literal text."
        )
    return dated


@lru_cache(8)
def _needs_parts(template: str) -> bool:
    """Tell whether a template shows content only in parts, as that of an image-and-text model may."""

    def shows(content: Any) -> bool:
        chat = [{"role": "user", "content": content}]
        try:
            return "\ue000" in render_jinja_template([chat], chat_template=template, bos_token="")[0][0]
        except _FAILURES:
            return False

    return not shows("\ue000") and shows([{"type": "text", "text": "\ue000"}])


def _with_content_parts(message: Message) -> Message:
    text = message.get("content")
    return message | {"content": [{"type": "text", "text": text}]} if isinstance(text, str) else message


def as_template_takes(messages: Sequence[Message], template: str) -> list[Message]:
    """Return the messages, with their text in parts if the template shows only those."""
    return list(map(_with_content_parts, messages) if _needs_parts(template) else messages)


def renderer(
    template: str, variables: Mapping[str, Any], date: datetime.date | None, tools: Any = None
) -> Render:
    """Return a function that renders conversations. `variables` are the special tokens and the user's."""
    template = fix_date(template, date) if date else template
    variables = {name: value for name, value in variables.items() if name in template}  # Each costs a copy.

    def render(messages: Sequence[Message], prompt: bool) -> str:
        try:
            chat = as_template_takes(messages, template)
            rendered: Any = render_jinja_template(
                [chat], tools, chat_template=template, add_generation_prompt=prompt, **variables
            )
        except _FAILURES as error:
            raise InputError(f"The chat template fails: {str(error).rstrip('.!')}") from None
        return rendered[0][0]

    return render

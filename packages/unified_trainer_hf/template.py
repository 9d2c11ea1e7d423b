"""Renders a chat template in Transformers' sandbox, on a fixed date."""

import datetime
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from unified_trainer.data.chat import Message, Render
from unified_trainer.errors import InputError


def renderer(
    template: str, variables: Mapping[str, Any], date: datetime.date | None, tools: Any = None
) -> Render:
    """`variables` are the special tokens and the user's own."""
    fixed: dict[str, Any] = {"strftime_now": date.strftime} if date else {}

    def render(messages: Sequence[Message], prompt: bool) -> str:
        try:
            texts, _ = render_jinja_template(
                [list(messages)],
                tools,
                chat_template=template,
                add_generation_prompt=prompt,
                **fixed,
                **variables,
            )
        except (TemplateError, TypeError, ValueError, OverflowError, RecursionError) as error:
            raise InputError(
                f"The chat template fails: {error}. Correct the messages or the template."
            ) from None
        return texts[0]

    return render

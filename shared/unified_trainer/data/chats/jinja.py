"""The Jinja that we write: `chatml`, `rwkv_world`, and what training adds to a model's template.

A continued run renders its data again, so a change to the text that these give is a change of stored data.
"""

import json
import re

from unified_trainer.data.tokenizing.tokenizer import Tokenizer

_TOOLS_AS_TEXT = r"""{#- Writes tools and their calls into the messages' text. -#}
{%- set written = namespace(messages=[], rest=messages, text='') -%}
{%- if tools -%}
    {%- if messages[0].role == 'system' -%}
        {%- set written.text = messages[0].content + '\n\n' -%}
        {%- set written.rest = messages[1:] -%}
    {%- endif -%}
    {%- set written.text = written.text + 'You may call these tools:\n<tools>\n' -%}
    {%- for tool in tools -%}
        {%- set written.text = written.text + (tool | tojson) + '\n' -%}
    {%- endfor -%}
    {%- set written.messages = [{'role': 'system', 'content': written.text + '</tools>'}] -%}
{%- endif -%}
{%- for message in written.rest -%}
    {%- if message.tool_calls -%}
        {%- set written.text = message.content or '' -%}
        {%- for call in message.tool_calls -%}
            {%- set function = call.function or call -%}
            {%- set given = function.arguments -%}
            {%- set written.text = written.text + ('\n' if written.text else '') + '<tool_call>\n{"name": '
                + (function.name | tojson) + ', "arguments": '
                + (given if given is string else given | tojson) + '}\n</tool_call>' -%}
        {%- endfor -%}
        {%- set written.messages = written.messages + [{'role': message.role, 'content': written.text}] -%}
    {%- else -%}
        {%- set written.messages = written.messages + [message] -%}
    {%- endif -%}
{%- endfor -%}
{%- set messages = written.messages %}
"""

_CHATML = r"""{%- for message in messages -%}
    {{- '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\n' -}}{%- endif -%}
"""

_CHATML_WITH_EOS = r"""{%- for message in messages -%}
    {{- ('' if loop.first else '\n') + '<|im_start|>' + message.role + '\n' + message.content -}}
    {{- eos_token if message.role == 'assistant' else '<|im_end|>' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '\n<|im_start|>assistant\n' -}}{%- endif -%}
"""

_WORLD_MARK = "{#- RWKV's World format. -#}\n"
_WORLD = r"""{%- set turns = namespace(gap='') -%}
{%- for message in messages if message.role != 'system' or message.content | trim -%}
    {%- set text = message.content -%}
    {%- if message.role != 'assistant' -%}
        {%- set text = text.replace('\r\n', '\n').split('\n') | select | join('\n') -%}
    {%- endif -%}
    {%- set speaker = {'developer': 'system', 'tool': 'user'}.get(message.role, message.role) -%}
    {%- if message.role == 'tool' and not loop.first and loop.previtem.role == 'tool' -%}
        {{- '\n' -}}
    {%- else -%}
        {{- turns.gap + (speaker | capitalize) + ': ' -}}
        {%- set turns.gap = '\n\n' -%}
    {%- endif -%}
    {%- if message.role == 'tool' -%}
        {{- '<tool_response>\n' + (text | trim) + '\n</tool_response>' -}}
    {%- else -%}
        {{- text | trim -}}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- turns.gap + 'Assistant:' -}}{%- endif -%}
"""
WORLD = _WORLD_MARK + _TOOLS_AS_TEXT + _WORLD
"""The format of RWKV's World and G1 models. A blank line parts the turns, so only a reply keeps its own."""

_PROMPT_START = "{#- Ends with the prompt that fine-tuning showed. -#}{%- set as_written %}\n"
_PROMPT_END = "{% endset -%}{%- if add_generation_prompt and as_written.endswith("


def chatml(tokenizer: Tokenizer) -> str:
    """Return ChatML with tools. If the tokenizer has no `<|im_end|>`, a reply ends with its EOS."""
    lacks_end = tokenizer.id_of("<|im_end|>") is None and "eos_token" in tokenizer.special_tokens
    adds_bos = tokenizer.beginning and "bos_token" in tokenizer.special_tokens
    bos = "{{- bos_token -}}\n" if adds_bos else ""
    return _TOOLS_AS_TEXT + bos + (_CHATML_WITH_EOS if lacks_end else _CHATML)


def is_world(template: str) -> bool:
    """Return whether a template is `WORLD`, also as a checkpoint has it or as a user has changed it."""
    return _WORLD_MARK in template


def with_tools(template: str) -> str:
    """Give a ChatML template that knows nothing of tools those of `chatml`. Any other stays as it is."""
    is_plain_chatml = "<|im_start|>" in template and not re.search(r"\btools\b|tool_calls", template)
    return _TOOLS_AS_TEXT + template if is_plain_chatml else template


def with_prompt(template: str, asked: str, shown: str) -> str:
    """Make a template whose generation prompt ends with `asked` end with `shown` instead."""
    old, new = (json.dumps(text, ensure_ascii=False) for text in (asked, shown))
    # The template measures the text itself, since llama.cpp counts bytes and Jinja characters.
    kept = f"as_written[:0 - ({old} | length)]" if asked else "as_written"
    body = template.removesuffix("\n")  # As Jinja does at the end of a template
    choice = f"{old}) -%}}{{{{- {kept} + {new} -}}}}{{%- else -%}}{{{{- as_written -}}}}{{%- endif -%}}"
    return _PROMPT_START + body + _PROMPT_END + choice


def without_prompt(template: str) -> str:
    """Undo `with_prompt`, since other data may show the template's original prompt again."""
    if not template.startswith(_PROMPT_START):
        return template
    return template.removeprefix(_PROMPT_START).rpartition(_PROMPT_END)[0] + "\n"

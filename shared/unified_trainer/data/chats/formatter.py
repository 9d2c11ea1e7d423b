"""Applies a chat template: to a conversation for its examples, and to a question for its prompt."""

import datetime
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from os.path import commonprefix
from typing import Any, NamedTuple, Protocol

from unified_trainer.config.data import CHATML, NO_TEMPLATE, WORLD, DataConfig
from unified_trainer.data.chats import jinja
from unified_trainer.data.chats.guard import (
    Element,
    TaggedConversation,
    Unrenderable,
    render_without_loss,
    without_python_arguments,
)
from unified_trainer.data.chats.messages import SYSTEM_ROLES, Conversation, Message, Render, is_trained
from unified_trainer.data.chats.replies import (
    Reply,
    Stops,
    WorldStops,
    asks_after_a_user,
    last_reply,
    mark_replies,
)
from unified_trainer.data.chats.rewrites import apply_rewrites, protect_reasoning, rewrite_sets
from unified_trainer.data.findings import Findings
from unified_trainer.data.packing.bins import MarkedText
from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.plugins.optional import Plugin
from unified_trainer.utils.errors import InputError

_LONGEST_PROMPT_END = 100
"""The most characters in which two prompts may differ. A longer difference lies in the messages."""
_SOME_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "?", "parameters": {"type": "object", "properties": {}}},
}


class TemplatePlugin(Protocol):
    def renderer(
        self, template: str, variables: Mapping[str, Any], date: datetime.date | None, tools: Any = None
    ) -> Render:
        """Return a function that renders conversations with this Jinja template."""


CHAT_TEMPLATES = Plugin[TemplatePlugin]("template", extra="hf")


class _Rendered(NamedTuple):
    rewrites: Sequence[str]
    examples: list[MarkedText]
    replies: dict[int, Reply]
    """The replies that were rendered in full, by index: at least the first and the last."""


class ChatFormatter:
    """Renders conversations with a config's chat template, and notes in `findings` what that took."""

    def __init__(self, tokenizer: Tokenizer, config: DataConfig, findings: Findings | None = None) -> None:
        self._tokenizer = tokenizer
        self._config = config
        self.findings = findings or Findings()
        self._variables = tokenizer.special_tokens | config.chat_template_kwargs
        self._stops: dict[str, Stops] = {}
        self._asks: dict[str, bool] = {}

    @cached_property
    def template(self) -> str | None:
        named = self._config.chat_template
        if named == CHATML:
            return jinja.chatml(self._tokenizer)
        if named == WORLD:
            return jinja.WORLD
        return None if named == NO_TEMPLATE else named or self._tokenizer.chat_template

    @property
    def tool_template(self) -> str | None:
        return None if self._config.chat_template else self._tokenizer.tool_template

    @property
    def end(self) -> int | str:
        """The token that ends a reply, or else the text, which may be empty."""
        return self._stops_of(self._base_template).end

    @property
    def lead(self) -> str:
        """What stands between the prompt and a reply's text, as a part of the reply's first token."""
        return self._stops_of(self._base_template).lead

    def templates_as_trained(self, findings: Findings) -> dict[str, str]:
        """Return the run's templates by name. A `data.chat_template` replaces all of the tokenizer's."""
        others = {} if self._config.chat_template else self._tokenizer.other_templates
        default = self.template
        if default and (findings.prompts or findings.wrote_tools):  # It asks for a reply as the examples did.
            default = self._template_with_tools if findings.wrote_tools else self._base_template
            asked, shown = max(findings.prompts, key=findings.prompts.__getitem__, default=("", ""))
            if asked or shown:
                default = jinja.with_prompt(default, asked, shown)
        return {**others, "default": default} if default else {**others}

    def prompt_text(self, conversation: Conversation) -> str:
        """Return the text that asks for a conversation's last reply, laid out as in training.

        Raises `Unrenderable`.
        """
        template = self._template_for(conversation)
        messages, tools = apply_rewrites(conversation, self._render(conversation, template).rewrites)
        if self.template and template == self._base_template:
            template = self.template  # With the prompt that training showed
        text = self._renderer(template, tools)(messages[:-1], True)
        return text.encode(errors="replace").decode()  # A shell passes any bytes.

    def plain_text(self, messages: Sequence[Message], asks: bool) -> str:
        """Return messages as the template alone shows them. With `asks`, the start of a reply follows."""
        return self._renderer(self.template or self._base_template, None)(messages, asks)

    def examples(self, conversation: Conversation) -> list[MarkedText]:
        """Return texts that hold all of a conversation, and train all of each reply, with a stop.

        What follows the last reply is left out, as nothing is learned from it. Raises `Unrenderable`.
        """
        messages, tools = conversation
        indices = _reply_indices(messages)
        trained = Conversation(messages[: max(indices, default=-1) + 1], tools)
        template = self._template_for(trained)
        if not indices:
            return []
        rendered = self._render(trained, template)
        self._note(rendered, template, has_calls=any("tool_calls" in messages[index] for index in indices))
        if len(self.findings.systems) < 2:
            system = messages[0]["content"] if messages[0]["role"] in SYSTEM_ROLES else ""
            self.findings.systems.add(system if isinstance(system, str) else "")
        return list(map(self._stops_of(template).as_last, rendered.examples))

    def _template_for(self, conversation: Conversation) -> str:
        messages, tools = conversation
        if tools and self.tool_template:
            return self.tool_template
        uses_tools = tools or any("tool_calls" in message for message in messages)
        return self._template_with_tools if uses_tools else self._base_template

    @cached_property
    def _base_template(self) -> str:
        if self.template is None:
            fix = (
                f"Set `data.chat_template` to `{self._tokenizer.chat_format or CHATML}`, or to a Jinja file."
            )
            raise InputError(f"a conversation needs a chat template, and there is none. {fix}")
        return jinja.without_prompt(self.template)

    @cached_property
    def _template_with_tools(self) -> str:
        return jinja.with_tools(self._base_template)

    @cached_property
    def _plugin(self) -> Any:
        return CHAT_TEMPLATES.load("A chat template")

    def _renderer(self, template: str, tools: Any) -> Render:
        date = self._config.chat_date or datetime.date.today()
        return protect_reasoning(self._plugin.renderer(template, self._variables, date, tools))

    def _render(self, conversation: Conversation, template: str) -> _Rendered:
        tagged = TaggedConversation(conversation)
        trained = _reply_indices(conversation.messages)

        def attempt(rewrites: Sequence[str]) -> tuple[_Rendered, list[Element]]:
            messages, tools = apply_rewrites(conversation, rewrites)
            render_reply = partial(self._render_reply, template, self._renderer(template, tools))
            examples, replies = mark_replies(messages, _reply_indices(messages), render_reply)

            messages, tools = apply_rewrites(tagged.conversation, rewrites)
            render = self._renderer(template, tools)
            texts = []
            for index in _reply_indices(messages)[-len(examples) :]:
                shown = messages if len(examples) == 1 else [messages[index]]
                texts.append(without_python_arguments(render(messages[: index + 1], False), shown))
            indices = [trained] if len(examples) == 1 else [[index] for index in trained]
            return _Rendered(rewrites, examples, replies), tagged.lost(zip(texts, indices, strict=True))

        return render_without_loss(conversation, template, attempt)

    def _render_reply(self, template: str, render: Render, messages: list[Message]) -> Reply:
        """Render a conversation that ends with a reply, which gets the stop if it lacks it."""
        if template not in self._asks:
            self._asks[template] = asks_after_a_user(self._renderer(template, None))
        reply = last_reply(messages, render, asks_after_a_user=self._asks[template])
        stops = self._stops_of(template)
        if reply.text.endswith(stops.lead, 0, reply.start):
            reply = reply._replace(start=reply.start - len(stops.lead))
        stop = stops.after_calls if "tool_calls" in messages[-1] else stops.after_reply
        if not reply.text.rstrip().endswith(stop.endings, reply.start):
            reply = reply._replace(text=reply.text + stop.text, added_stop=True)
        count = reply.text.count(stop.spelling, reply.start) if stop.spelling else 0
        if count > 1 and count > 1 + str(messages[-1]).count(stop.spelling):
            raise InputError(f"The chat template puts the stop `{stop.spelling}` into the middle of a reply")
        return reply

    def _stops_of(self, template: str) -> Stops:
        if template not in self._stops:
            kind = WorldStops if jinja.is_world(template) else Stops
            self._stops[template] = kind(self._tokenizer, partial(self._probe, template))
        return self._stops[template]

    def _probe(self, template: str, messages: list[Message], wanted: str) -> str:
        """Render messages so that they show `wanted`. Some templates insist on tools or a system message."""
        for start, tools in (([], None), ([], [_SOME_TOOL]), ([{"role": "system", "content": "?"}], None)):
            conversation = Conversation([*start, *messages], tools)
            for rewrites in rewrite_sets(conversation, template):
                with suppress(InputError):
                    changed = apply_rewrites(conversation, rewrites)
                    text = self._renderer(template, changed.tools)(changed.messages, False)
                    if wanted in text:
                        return text
        return ""

    def _note(self, rendered: _Rendered, template: str, *, has_calls: bool) -> None:
        findings = self.findings
        stops = self._stops_of(template)
        findings.notes.update(rendered.rewrites)
        if template is not self.tool_template and template != self._base_template:
            findings.wrote_tools = True
        if not jinja.is_world(template) and any(reply.added_stop for reply in rendered.replies.values()):
            findings.notes["with a stop that the template lacks"] += 1
        used = [stops.after_reply, stops.after_calls] if has_calls else [stops.after_reply]
        findings.stop_ids.update(stop.token for stop in used if stop.token is not None)
        if asked := [index for index in rendered.replies if index]:  # An opening greeting has no prompt.
            findings.prompts[_prompt_ends(rendered.replies[min(asked)])] += 1


def render_without_template(conversation: Conversation) -> list[MarkedText]:
    """Return the example of one prompt and its reply under no template. A system prompt comes first."""
    messages, tools = conversation
    if not (indices := _reply_indices(messages)):
        return []
    *before, reply = messages[: indices[-1] + 1]
    if tools or "tool_calls" in reply:
        kind = "tools" if tools else "tool_calls"
        raise Unrenderable("Without a chat template, tools cannot be shown", kind)
    if "reasoning_content" in reply:
        raise Unrenderable("Without a chat template, a reply's reasoning cannot be shown", "reasoning")
    if [message["role"] for message in before] not in ([], ["user"], ["system", "user"]):
        raise Unrenderable("Without a chat template, only one prompt and its reply can be shown")
    prompt = "\n\n".join(message["content"] for message in before)
    return [MarkedText(prompt + reply["content"], [(len(prompt), len(prompt) + len(reply["content"]))])]


def _reply_indices(messages: Sequence[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if is_trained(message)]


def _prompt_ends(reply: Reply) -> tuple[str, str]:
    """Return how the template's prompt and the text before a reply end, from where they differ."""
    if reply.start == len(reply.prompt) and reply.text.startswith(reply.prompt):
        return "", ""
    # A space or the start of a tag at the end belongs to the reply's first token.
    shown = re.sub(r" ?(</?\|?)?\Z", "", reply.text[: reply.start])
    same = len(commonprefix([reply.prompt, shown]))  # noqa: RUF071
    ends = reply.prompt[same:], shown[same:]
    return ends if max(map(len, ends)) <= _LONGEST_PROMPT_END and ends[0] != " " else ("", "")

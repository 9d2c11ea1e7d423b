"""A tokenizer's chat template at work: the examples of a conversation, and the prompt for a reply."""

import datetime
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from os.path import commonprefix
from typing import Any, NamedTuple, Protocol

from unified_trainer.config.data import CHATML, NO_TEMPLATE, DataConfig
from unified_trainer.data.chats import jinja
from unified_trainer.data.chats.guard import Part, Tagged, without_python_arguments
from unified_trainer.data.chats.messages import SYSTEM_ROLES, Conversation, Message, Render, is_trained
from unified_trainer.data.chats.replies import Reply, asks_after_a_user, last_reply, mark_replies
from unified_trainer.data.chats.rewrites import Rewrite, keeping_reasoning, rewritten, ways_to_render
from unified_trainer.data.chats.stops import Stops
from unified_trainer.data.findings import Findings
from unified_trainer.data.packing.bins import Marked
from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.plugins.optional import Plugin
from unified_trainer.utils.errors import InputError

_LONGEST_PROMPT_END = 100
"""Characters. A longer difference between two prompts lies in the messages, not in how they ask."""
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


class Unrenderable(InputError):
    """A template fails on a conversation, or leaves a part of it out."""

    def __init__(self, problem: str, kind: str | None = None) -> None:
        drops = f"`data.drop={kind}` to drop such parts, or " if kind else ""
        super().__init__(
            f"{problem}. Give another `data.chat_template`, such as `chatml`. Or set {drops}"
            "`data.drop=records` to drop such records."
        )
        self.problem, self.kind = problem, kind


class _Rendered(NamedTuple):
    way: Sequence[Rewrite]
    examples: list[Marked]
    replies: dict[int, Reply]
    """At least the first and the last."""


class Turns:
    """It notes in `findings` what it did to the conversations that it was given."""

    def __init__(self, tokenizer: Tokenizer, config: DataConfig, findings: Findings | None = None) -> None:
        self._tokenizer, self._config, self.findings = tokenizer, config, findings or Findings()
        self._variables = tokenizer.special_tokens | config.chat_template_kwargs
        self._stops: dict[str, Stops] = {}
        self._asks: dict[str, bool] = {}

    @cached_property
    def template(self) -> str | None:
        named = self._config.chat_template
        if named == CHATML:
            return jinja.chatml(self._tokenizer)
        return None if named == NO_TEMPLATE else named or self._tokenizer.chat_template

    @property
    def tool_template(self) -> str | None:
        return None if self._config.chat_template else self._tokenizer.tool_template

    @property
    def end(self) -> int | str:
        """The token that ends a reply, or else the text, which may be empty."""
        return self._stops_of(self._plain).end

    def templates_as_trained(self, findings: Findings) -> dict[str, str]:
        """Return the run's templates by name. A `data.chat_template` replaces all of the tokenizer's."""
        others = {} if self._config.chat_template else self._tokenizer.other_templates
        default = self._as_trained(findings)
        return {**others, "default": default} if default else {**others}

    def _as_trained(self, findings: Findings) -> str | None:
        """Return the template that asks for a reply as the examples of `findings` did."""
        if not (self.template and (findings.prompts or findings.wrote_tools)):
            return self.template
        template = self._with_tools if findings.wrote_tools else self._plain
        asked, shown = max(findings.prompts, key=findings.prompts.__getitem__, default=("", ""))
        if asked or shown:
            return jinja.with_prompt(template, asked, shown)
        return template

    def asking(self, prompt: str, system: str | None = None) -> list[int]:
        """Return the tokens that ask for a reply, with a system message where training would put it."""
        said = {"system": system, "user": prompt, "assistant": "?"}
        given = Conversation(
            [{"role": role, "content": text} for role, text in said.items() if text is not None]
        )
        try:
            way = self._rendered(given, self._plain).way
        except Unrenderable as error:
            raise InputError(f"{error.problem}. Pass `--no-chat`, or change the messages.") from None
        assert self.template is not None
        text = self._renderer(self.template, None)(rewritten(given, way).messages[:-1], True)
        return self._tokenizer.encode_chat(
            text.encode(errors="replace").decode()
        )  # A shell passes any bytes.

    def examples(self, conversation: Conversation) -> list[Marked]:
        """Return texts that hold all of a conversation, and train each reply whole, with a stop.

        What follows the last reply is left out, as nothing is learned from it. Raises `Unrenderable`.
        """
        messages, tools = conversation
        plain = (tools and self.tool_template) or self._plain
        if not (places := _replies(messages)):
            return []
        uses_tools = tools or any("tool_calls" in message for message in messages[: places[-1] + 1])
        template = self._with_tools if uses_tools and plain is not self.tool_template else plain
        rendered = self._rendered(Conversation(messages[: places[-1] + 1], tools), template)
        self._note(rendered, template, has_calls=any("tool_calls" in messages[place] for place in places))
        if len(self.findings.systems) < 2:
            system = messages[0]["content"] if messages[0]["role"] in SYSTEM_ROLES else ""
            self.findings.systems.add(system if isinstance(system, str) else "")
        return rendered.examples

    @cached_property
    def _plain(self) -> str:
        if self.template is None:
            raise InputError(
                "a conversation needs a chat template, and there is none. Set `data.chat_template` to "
                "`chatml`, or to a Jinja file."
            )
        return jinja.without_prompt(self.template)

    @cached_property
    def _with_tools(self) -> str:
        return jinja.with_tools(self._plain)

    @cached_property
    def _engine(self) -> Any:
        return CHAT_TEMPLATES.load("A chat template")

    def _renderer(self, template: str, tools: Any) -> Render:
        date = self._config.chat_date or datetime.date.today()
        return keeping_reasoning(self._engine.renderer(template, self._variables, date, tools))

    def _rendered(self, conversation: Conversation, template: str) -> _Rendered:
        """Render a conversation in the first way that loses nothing."""
        tagged, trained = Tagged(conversation), _replies(conversation.messages)
        failure, fewest = None, list[Part]()
        for way in ways_to_render(conversation, template):
            try:
                changed = rewritten(conversation, way)
                examples, replies = self._marked(changed, template)
                texts = self._texts(rewritten(tagged.conversation, way), template, len(examples))
                places = [trained] if len(examples) == 1 else [[place] for place in trained]
                lost = tagged.lost(zip(texts, places, strict=True))
            except InputError as error:
                failure = failure or error
                continue
            if not lost:
                return _Rendered(way, examples, replies)
            fewest = lost if not fewest or len(lost) < len(fewest) else fewest
        if fewest:
            raise Unrenderable(f"The chat template leaves out {fewest[0].name}", fewest[0].kind)
        raise Unrenderable(str(failure))

    def _marked(self, conversation: Conversation, template: str) -> tuple[list[Marked], dict[int, Reply]]:
        messages, tools = conversation
        if template not in self._asks:
            self._asks[template] = asks_after_a_user(self._renderer(template, None))
        render, stops, asks = self._renderer(template, tools), self._stops_of(template), self._asks[template]

        def reply_of(some: list[Message]) -> Reply:
            return _with_stop(last_reply(some, render, asks_after_a_user=asks), some[-1], stops)

        return mark_replies(messages, _replies(messages), reply_of)

    def _texts(self, conversation: Conversation, template: str, count: int) -> Iterator[str]:
        """Yield the text of each of `count` examples."""
        messages, render = conversation.messages, self._renderer(template, conversation.tools)
        for place in _replies(messages)[-count:]:
            text = render(messages[: place + 1], False)
            yield without_python_arguments(text, messages[place : place + 1] if count > 1 else messages)

    def _stops_of(self, template: str) -> Stops:
        if template not in self._stops:
            self._stops[template] = Stops(self._tokenizer, partial(self._probe, template))
        return self._stops[template]

    def _probe(self, template: str, messages: list[Message], wanted: str) -> str:
        """Some templates insist on a system message or on tools."""
        for start, tools in (([], None), ([], [_SOME_TOOL]), ([{"role": "system", "content": "?"}], None)):
            conversation = Conversation([*start, *messages], tools)
            for way in ways_to_render(conversation, template):
                with suppress(InputError):
                    changed = rewritten(conversation, way)
                    if wanted in (text := self._renderer(template, changed.tools)(changed.messages, False)):
                        return text
        return ""

    def _note(self, rendered: _Rendered, template: str, *, has_calls: bool) -> None:
        findings, stops = self.findings, self._stops_of(template)
        for rewrite in rendered.way:
            findings.notes[rewrite.note] += 1
        if template is not self.tool_template and template != self._plain:
            findings.wrote_tools = True
        if any(reply.added_stop for reply in rendered.replies.values()):
            findings.notes["with a stop that the template lacks"] += 1
        for stop in (stops.of_reply, stops.of_call) if has_calls else (stops.of_reply,):
            findings.stop_ids.update(() if stop.token is None else (stop.token,))
        findings.prompts[_prompt_ends(rendered.replies[min(rendered.replies)])] += 1


def joined_as_they_are(conversation: Conversation) -> list[Marked]:
    """Return the example of one prompt and its reply under no template. A system prompt comes first."""
    messages, tools = conversation
    if not (places := _replies(messages)):
        return []
    *before, reply = messages[: places[-1] + 1]
    if tools or "tool_calls" in reply:
        raise Unrenderable(
            "Without a chat template, tools cannot be shown", "tools" if tools else "tool_calls"
        )
    if "reasoning_content" in reply:
        raise Unrenderable("Without a chat template, a reply's reasoning cannot be shown", "reasoning")
    if [message["role"] for message in before] not in ([], ["user"], ["system", "user"]):
        raise Unrenderable("Without a chat template, only one prompt and its reply can be shown")
    prompt = "\n\n".join(message["content"] for message in before)
    return [Marked(prompt + reply["content"], [(len(prompt), len(prompt) + len(reply["content"]))])]


def _replies(messages: Sequence[Message]) -> list[int]:
    return [place for place, message in enumerate(messages) if is_trained(message)]


def _with_stop(reply: Reply, message: Message, stops: Stops) -> Reply:
    stop = stops.of_call if "tool_calls" in message else stops.of_reply
    if not reply.text.rstrip().endswith(stop.endings, reply.start):
        reply = reply._replace(text=reply.text + stop.text, added_stop=True)
    count = reply.text.count(stop.spelling, reply.start) if stop.spelling else 0
    if count > 1 and count > 1 + str(message).count(stop.spelling):
        raise InputError(f"The chat template puts the stop `{stop.spelling}` into the middle of a reply")
    return reply


def _prompt_ends(reply: Reply) -> tuple[str, str]:
    """Return how the template's prompt and the text before a reply end, from where they differ."""
    if reply.start == len(reply.prompt) and reply.text.startswith(reply.prompt):
        return "", ""
    # A space or the start of a tag at the end belongs to the reply's first token.
    shown = re.sub(r" ?(</?\|?)?\Z", "", reply.text[: reply.start])
    same = len(commonprefix([reply.prompt, shown]))  # noqa: RUF071
    ends = reply.prompt[same:], shown[same:]
    return ends if max(map(len, ends)) <= _LONGEST_PROMPT_END and ends[0] != " " else ("", "")

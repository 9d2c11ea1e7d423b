"""Seeded conversations in which no word comes twice, so that a test can see where each part went."""

import itertools
import json
import random
import re

WORD = re.compile(r"w\d{4}z")
KINDS = (
    *("one turn", "several turns", "many turns", "parts"),
    *("system", "developer", "later system", "context only"),
    *("reasoning field", "reasoning in text"),
    *("call", "call as text", "parallel calls", "text beside a call", "reasoning and calls", "many calls"),
)
ALTERNATING = KINDS[:4]


def words(value):
    return set(WORD.findall(json.dumps(value)))


def conversation(kind, seed):
    """A record with `messages`, and with `tools` if it has calls."""
    rng, numbers, ids = random.Random(f"{kind} {seed}"), itertools.count(), itertools.count()

    def word():
        return f"w{next(numbers):04}z"

    def text():
        return word() + "".join(
            rng.choice([" ", ", ", ".\n", ' "é" ']) + word() for _ in range(rng.randint(0, 3))
        )

    def say(role):
        if kind == "parts":
            return {"role": role, "content": [{"type": "text", "text": text() + "."} for _ in range(2)]}
        if role == "assistant" and kind in ("reasoning field", "reasoning and calls"):
            return {"role": role, "content": text(), "reasoning_content": text()}
        if role == "assistant" and kind == "reasoning in text":
            return {"role": role, "content": f"<think>\n{text()}\n</think>\n\n{text()}"}
        return {"role": role, "content": text()}

    def calling(count):
        calls, results = [], []
        for _ in range(count):
            arguments, number = {"place": text(), "days": rng.randint(2, 9)}, f"{next(ids):09}"
            function = {
                "name": "look",
                "arguments": json.dumps(arguments) if "as text" in kind else arguments,
            }
            calls.append({"id": number, "type": "function", "function": function})
            results.append({"role": "tool", "tool_call_id": number, "name": "look", "content": text()})
        beside = text() if kind == "text beside a call" else ""
        return [say("assistant") | {"content": beside, "tool_calls": calls}, *results]

    turns = {"one turn": 1, "many turns": 12, "many calls": 6}.get(kind, rng.randint(2, 3))
    messages = [say(kind)] if kind in ("system", "developer") else []
    for turn in range(turns):
        messages += [say("system")] if kind == "later system" and turn == 1 else []
        messages += [say("user"), *(calling(1 + ("parallel" in kind)) if "call" in kind else ())]
        messages += [say("assistant") | ({"weight": 0} if kind == "context only" and not turn else {})]
    if "call" not in kind:
        return {"messages": messages}
    properties = {
        name: {"type": of, "description": "Which"} for name, of in (("place", "string"), ("days", "integer"))
    }
    schema = {"type": "object", "properties": properties, "required": ["place"]}
    tools = [{"type": "function", "function": {"name": "look", "description": text(), "parameters": schema}}]
    return {"messages": messages} | ({"tools": tools} if seed % 2 == 0 else {})

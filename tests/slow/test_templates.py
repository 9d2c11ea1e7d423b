"""Every chat template that TRL ships, on every kind of conversation."""

import copy
import datetime
import json
import re
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest

from conversations import ALTERNATING, KINDS, WORD, conversation, words
from toy_tokenizer import byte_pairs
from unified_trainer.config.data import DataConfig
from unified_trainer.data.chats.formatter import ChatFormatter
from unified_trainer.data.chats.guard import Unrenderable
from unified_trainer.data.chats.messages import Conversation, parse_messages
from unified_trainer_hf.tokenizer import HfTokenizer

TEMPLATES = sorted(Path(find_spec("trl").origin).parent.glob("chat_templates/*.jinja"))
MARKERS = re.compile(
    r"<[|\uff5c][\w▁:-]+[|\uff5c]?>|<[\w-]+\|>|<\w*(?:of_turn|utterance)>|\[/?[A-Z_]{4,}\]|</?assistant>"
)
"""What these models' tokenizers have as special tokens."""
pytestmark = pytest.mark.slow
ADDED_STOP = "with a stop that the template lacks"


def in_transformers(tokenizer, messages, tools):
    """The texts that Transformers gives, with each content as a text and as a list of parts."""
    texts = [
        one | {"content": "".join(part["text"] for part in one["content"])}
        if isinstance(one["content"], list)
        else one
        for one in messages
    ]
    texts = copy.deepcopy(texts)
    for call in (call for one in texts for call in one.get("tool_calls", ())):
        if isinstance(call["function"]["arguments"], str):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    parts = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in texts]
    for form in (texts, parts):
        try:
            yield tokenizer.apply_chat_template(form, tools, tokenize=False)
        except Exception:  # The other form is the template's.
            continue


def check(tokenizer, encoder, record):
    """Return how the conversation was rendered, after checking its examples."""
    messages, tools = record["messages"], record.get("tools")
    turns = ChatFormatter(encoder, DataConfig(chat_date=datetime.date.today()))
    try:
        examples = turns.examples(Conversation(parse_messages(messages), tools))
    except Unrenderable as error:
        assert re.match(
            r"The chat template (leaves out|fails:|puts the stop) \S.*`data.drop=records`",
            str(error),
            re.DOTALL,
        )
        return "refused"
    places = [at for at, one in enumerate(messages) if one["role"] == "assistant" and one.get("weight") != 0]
    stops, replies = {tokenizer.eos_token_id, *turns.findings.stop_ids}, []
    for example in examples:
        for span in example.spans:
            [(tokens, trained)] = encoder.encode_marked([example._replace(spans=[span])])
            replies.append(tokens[trained].tolist())
    assert words(record) <= set(WORD.findall("".join(example.text for example in examples)))
    for place, ids in zip(places, replies, strict=True):
        stop = next(at for at, token in enumerate(ids) if token in stops)
        assert set(WORD.findall(tokenizer.decode(ids[:stop]))) == words(messages[place])
        assert not WORD.search(tokenizer.decode(ids[stop:]))
    if turns.findings.wrote_tools or (+turns.findings.notes).keys() - {ADDED_STOP}:
        return "another way"
    for place, example in zip(places[-len(examples) :], examples, strict=True):
        added = [
            example.text.removeprefix(text)
            for text in in_transformers(tokenizer, messages[: place + 1], tools)
        ]
        assert any(
            not text or (turns.findings.notes[ADDED_STOP] and len(tokenizer.encode(text.strip())) == 1)
            for text in added
        )
    return "Transformers' text"


@pytest.fixture(scope="module")
def counts():
    yield (found := Counter())
    print(f"\n{len(TEMPLATES)} templates: {dict(found)}")


@pytest.mark.parametrize("file", TEMPLATES, ids=lambda file: file.stem)
def test_a_conversation_is_trained_whole_with_a_stop_or_refused_by_cause(file, counts):
    template = file.read_text(encoding="utf-8")
    tokenizer = byte_pairs(template=template, extra=sorted(set(MARKERS.findall(template))))
    encoder = HfTokenizer(tokenizer)
    for kind in KINDS:
        for seed in range(2):
            try:
                outcome = check(tokenizer, encoder, conversation(kind, seed))
            except (AssertionError, StopIteration) as error:
                error.add_note(f"With {kind}, seed {seed}")
                raise
            assert outcome == "Transformers' text" or kind not in ALTERNATING, kind
            counts[outcome] += 1

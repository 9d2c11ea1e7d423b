"""Whatever a conversation holds is trained or refused, and each reply has a stop, under any template."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from conversations import KINDS, WORD, conversation, words
from documents import opened, shown_with, write_jsonl
from toy_tokenizer import CHATML, CUTS_REASONING, JOINS_ARGUMENTS, MARKERS, NO_END_OF_TURN, PLAIN, byte_pairs
from unified_trainer import InputError
from unified_trainer.config.data import DataConfig
from unified_trainer.data.chats import replies
from unified_trainer.data.chats.formatter import ChatFormatter
from unified_trainer.data.chats.guard import Unrenderable
from unified_trainer.data.chats.messages import Conversation, parse_messages
from unified_trainer.data.tokenizing.tokenizer import ByteTokenizer
from unified_trainer.generation.prompts import Prompter
from unified_trainer_hf import template as engine
from unified_trainer_hf.tokenizer import HfTokenizer

TOY = {"tokenizer": "toy", "seq_len": 512}
shown = shown_with(**TOY)
ASKED, ANSWERED = {"role": "user", "content": "Tide?"}, {"role": "assistant", "content": "Low."}
CALL = {"type": "function", "function": {"name": "tide", "arguments": '{"port":"Brest"}'}}
CALLING = {"role": "assistant", "content": "Let me look.", "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "0.2"}
ONLY_THE_CALL = CHATML.replace("{{ message.content }}", "{{ '' if message.tool_calls else message.content }}")
"""Llama 3.1's kind"""
SKIPS_SYSTEM = PLAIN.replace("in messages", "in messages if message.role != 'system'")
ENCODER = HfTokenizer(byte_pairs(extra=MARKERS))


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    byte_pairs(extra=MARKERS).save_pretrained("toy")


def chat(*messages, **more):
    return write_jsonl(Path("chats.jsonl"), [{"messages": list(messages), **more}])


def test_without_an_end_of_turn_what_opens_the_next_is_trained_as_the_stop():
    assert shown(chat(ASKED, ANSWERED, ASKED, ANSWERED), chat_template=NO_END_OF_TURN) == [
        "<|user|>Tide?<|assistant|>[Low.<|user|>]Tide?<|assistant|>[Low.<|user|>]"
    ]


def test_a_template_without_any_stop_token_gets_eos_after_each_reply():
    template = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n\n{% endfor %}"
    first = "user:\nTide?\n\nassistant:\n"
    assert shown(chat(ASKED, ANSWERED, ASKED, ANSWERED), chat_template=template) == [
        f"{first}Low.\n\n{first}[Low.\n\n</s>]",
        f"{first}[Low.\n\n</s>]",
    ]


def test_the_stop_is_the_token_that_ends_the_turn_and_none_that_ends_a_part():
    template = PLAIN.replace("<close>", "<close>{{ '<|end|>' * (message.role == 'assistant') }}")
    assert ChatFormatter(ENCODER, DataConfig(chat_template=template)).end == ENCODER.id_of("<|end|>")
    twice = PLAIN.replace("{{ message.content }}", "{{ message.content | replace('.', '<close>.') }}")
    with pytest.raises(InputError, match="puts the stop `<close>` into the middle of a reply"):
        shown(chat(ASKED, ANSWERED), chat_template=twice)


def test_reasoning_is_trained_although_the_template_cuts_it_or_knows_none():
    thinking = {"role": "assistant", "content": "<think>3*9</think>27"}
    assert shown(chat(ASKED, thinking, ASKED, thinking), chat_template=CUTS_REASONING) == [
        "<open>user\nTide?<close><open>assistant\n27<close>"
        "<open>user\nTide?<close><open>assistant\n[<think>3*9</think>27<close>]",
        "<open>user\nTide?<close><open>assistant\n[<think>3*9</think>27<close>]",
    ]
    for name in ("reasoning_content", "thinking", "reasoning"):
        assert shown(chat(ASKED, ANSWERED | {name: "The moon"}), chat_template=PLAIN) == [
            "<open>user\nTide?<close><open>assistant\n[<think>\nThe moon\n</think>\n\nLow.<close>]"
        ]


@pytest.mark.parametrize("template", [JOINS_ARGUMENTS, JOINS_ARGUMENTS.replace(" + ", " ~ ")])
def test_arguments_stay_the_text_that_they_were_for_a_template_that_joins_them(template):
    messages = [ASKED, CALLING, RESULT, ANSWERED]
    [example] = shown(chat(*messages), chat_template=template)
    expected = byte_pairs().apply_chat_template(messages, chat_template=template, tokenize=False)
    assert example.replace("[", "").replace("]", "") == expected
    assert '[Let me look.tide{"port":"Brest"}<close>]' in example


def test_a_system_message_goes_into_the_users_if_the_template_has_no_place_for_it():
    path = chat({"role": "system", "content": "Tide?"}, ASKED, ANSWERED)  # Its text is there anyway.
    assert shown(path, chat_template=SKIPS_SYSTEM) == [
        "<open>user\nTide?\n\nTide?<close><open>assistant\n[Low.<close>]"
    ]
    turns = ChatFormatter(ENCODER, DataConfig(chat_template=SKIPS_SYSTEM))
    assert (
        ENCODER.decode(Prompter(ENCODER, ENCODER.size, None, turns, "Hush.").of_text("Tide?").tokens)
        == "<open>user\nHush.\n\nTide?<close><open>assistant\n"
    )


@pytest.mark.parametrize(
    ("template", "messages", "more", "part", "kind", "gone"),
    [
        (ONLY_THE_CALL, [CALLING], {}, "the text beside the call in message 2", "text_beside_calls", "look"),
        (PLAIN, [CALLING, RESULT, ANSWERED], {}, "the call of `tide` in message 2", "tool_calls", "0.2"),
        (
            JOINS_ARGUMENTS.replace(" + call.function.arguments", ""),
            [CALLING, RESULT, ANSWERED],
            {},
            "an argument of the call of `tide` in message 2",
            "tool_calls",
            "tide",
        ),
        (
            PLAIN + "{# tools #}",
            [ANSWERED],
            {"tools": [{"name": "moon"}]},
            "the tool `moon`",
            "tools",
            "moon",
        ),
        (
            PLAIN + "{# It has a form of its own for thoughts. #}",
            [ANSWERED | {"reasoning_content": "moon"}],
            {},
            "the reasoning of message 2",
            "reasoning",
            "moon",
        ),
        (
            SKIPS_SYSTEM,
            [{"role": "system", "content": "Hush"}, ANSWERED],
            {},
            "message 2, whose",
            "system",
            "Hush",
        ),
        (
            PLAIN.replace("content }}", "content[:60] }}"),
            [ANSWERED | {"content": "a" * 99}],
            {},
            "message 2",
            "records",
            "aa",
        ),
    ],
)
def test_a_part_that_would_be_lost_is_refused_unless_it_is_dropped(
    template, messages, more, part, kind, gone
):
    records = [{"messages": [ASKED, ANSWERED]}, {"messages": [ASKED, *messages], **more}]
    path = write_jsonl(Path("chats.jsonl"), records)
    with pytest.raises(
        InputError, match=f"chats.jsonl, line 2: The chat template leaves out {part}.*`data.drop={kind}`"
    ):
        shown(path, chat_template=template)
    examples = shown(path, chat_template=template, drop=kind)
    assert len(examples) == (1 if kind == "records" else 2)
    assert gone not in "".join(examples)


def test_the_template_named_tool_use_renders_the_rows_with_tools():
    tokenizer = byte_pairs(template={"default": PLAIN, "tool_use": CHATML}, extra=MARKERS)
    tokenizer.save_pretrained("two")
    records = [{"messages": [ASKED, ANSWERED], "tools": tools} for tools in (None, [{"name": "tide"}])]
    examples = shown(write_jsonl(Path("chats.jsonl"), records), tokenizer="two")
    expected = [
        tokenizer.apply_chat_template(one["messages"], one["tools"], tokenize=False) for one in records
    ]
    assert [one.replace("[Low", "Low").removesuffix("]") for one in examples] == expected


def test_chatml_shows_tools_and_ends_a_reply_with_eos_where_it_has_no_token():
    path = chat(ASKED, CALLING, RESULT, ANSWERED, tools=[{"name": "tide"}])
    expected = (
        '<|im_start|>system\nYou may call these tools:\n<tools>\n{"name": "tide"}\n</tools><|im_end|>\n'
        "<|im_start|>user\nTide?<|im_end|>\n<|im_start|>assistant\n[Let me look.\n<tool_call>\n"
        '{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>END'
        "<|im_start|>tool\n0.2<|im_end|>\n<|im_start|>assistant\n[Low.END"
    )
    assert shown(path, chat_template="chatml") == [expected.replace("END", "</s>]\n").rstrip()]
    byte_pairs(template=None, adds_bos=True, extra=("<|im_start|>", "<|im_end|>")).save_pretrained("im")
    with_tokens = expected.replace("END", "<|im_end|>\n]")
    assert shown(path, chat_template="chatml", tokenizer="im") == [f"<s>{with_tokens}"]
    own = PLAIN.replace("<open>", "<|im_start|>").replace("<close>", "<|im_end|>\n")
    assert shown(path, chat_template=own, tokenizer="im") == [with_tokens]  # ChatML gets the tools anyway.


@given(
    st.sampled_from(
        [CHATML, PLAIN, NO_END_OF_TURN, CUTS_REASONING, JOINS_ARGUMENTS, ONLY_THE_CALL, "chatml"]
    ),
    st.sampled_from(KINDS),
    st.integers(0, 99),
)
def test_each_word_is_shown_and_only_those_of_replies_are_trained(template, kind, seed):
    record, turns = conversation(kind, seed), ChatFormatter(ENCODER, DataConfig(chat_template=template))
    given = Conversation(parse_messages(record["messages"]), record.get("tools"))
    try:
        examples = turns.examples(given)
    except Unrenderable:
        assert "call" in kind and template not in (CHATML, "chatml")
        return
    trained = [WORD.findall(text[start:end]) for text, spans in examples for start, end in spans]
    expected = [one for one in record["messages"] if one["role"] == "assistant" and one.get("weight") != 0]
    assert list(map(set, trained)) == list(map(words, expected))
    assert set(WORD.findall("".join(text for text, _ in examples))) == words(record)


@pytest.mark.parametrize(
    "template", [CHATML, NO_END_OF_TURN, CHATML.replace("<s>{{", "<s>{{ loop.index }}{{")]
)
def test_a_long_chat_gets_the_marks_that_rendering_every_start_of_it_gives(template, monkeypatch):
    given = Conversation(parse_messages(conversation("many turns", 0)["messages"]))
    quick = ChatFormatter(ENCODER, DataConfig(chat_template=template)).examples(given)
    monkeypatch.setattr(replies, "_SHORT", 10**6)
    assert ChatFormatter(ENCODER, DataConfig(chat_template=template)).examples(given) == quick


def test_ten_times_the_turns_render_ten_times_the_messages(monkeypatch):
    real, sizes = engine.render_jinja_template, []

    def counting(chats, *more, **options):
        sizes[-1] += len(chats[0])
        return real(chats, *more, **options)

    monkeypatch.setattr(engine, "render_jinja_template", counting)
    for pairs in (30, 300):
        sizes.append(0)
        opened(chat(*[ASKED, ANSWERED] * pairs), tokenizer="toy", seq_len=20_000)
    assert sizes[1] < 11 * sizes[0]


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("chatml", "<|im_start|>user\nTide?<|im_end|>\n<|im_start|>assistant\n"),
        ("rwkv_world", "User: Tide?\n\nAssistant:"),
    ],
)
@pytest.mark.parametrize("messages", [[ANSWERED], [ANSWERED, ASKED, ANSWERED]], ids=["alone", "answered"])
def test_an_opening_greeting_does_not_change_the_prompt(template, prompt, messages):
    training = ChatFormatter(ByteTokenizer(), DataConfig(chat_template=template))
    training.examples(Conversation(messages))
    stored = DataConfig(chat_template=training.templates_as_trained(training.findings)["default"])
    assert ChatFormatter(ByteTokenizer(), stored).prompt_text(Conversation([ASKED, ANSWERED])) == prompt

"""The loaders give conversations the guarantees that a config's run does."""

import json

import datasets
import pytest

import unified_trainer_hf as hf
from conversations import KINDS, WORD, conversation, words
from loader_kit import WITH_IMAGES, chat, numbers, save_processor, take, training, write_samples
from toy_tokenizer import CHATML, byte_pairs
from unified_trainer.data.packing.constant_length import WindowPosition
from unified_trainer_hf.loaders.arguments import WindowOptions
from unified_trainer_hf.loaders.windows import DatasetWindows

PLAIN = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
CUTS_REASONING = CHATML.replace("message.content", "message.content.split('</think>')[-1]")
JOINS_ARGUMENTS = CHATML.replace("call.function | tojson", "call.function.name + call.function.arguments")
TOOLS = [{"type": "function", "function": {"name": "weave"}}]
CALL = {"type": "function", "function": {"name": "weave", "arguments": '{"rows": 3}'}}


def joined(tokenizer, data):
    """The text of one pass, in its order."""
    options = WindowOptions(
        seq_length=1,
        content_field="messages",
        infinite=False,
        seed=0,
        label_shift=False,
        shuffle_windows=False,
    )
    windows = DatasetWindows(tokenizer, data, options)
    return tokenizer.decode([window["input_ids"][0] for window, _ in windows.read(WindowPosition())])


def replies(tokenizer, data):
    """The text of the inputs, and that of the targets."""
    args = {"dataset": data, "block_size": 4096, "micro_batch_size": 99}
    [batch] = hf.prepare_validation_batches(args, tokenizer, data_layout="padded_varlen")
    inputs, labels = batch["input_ids"][batch["attention_mask"] == 1], batch["labels"]
    return tokenizer.decode(inputs), tokenizer.decode(labels[labels != -100])


@pytest.mark.parametrize("template", [CHATML, CUTS_REASONING, JOINS_ARGUMENTS], ids=["all", "cuts", "joins"])
def test_every_word_of_every_kind_of_conversation_is_served(template):
    tokenizer = byte_pairs(template=template)
    for kind in KINDS:
        row = conversation(kind, 0)
        inputs, targets = replies(tokenizer, [row])
        trained = [one for one in row["messages"] if one["role"] == "assistant" and one.get("weight", 1)]
        assert set(WORD.findall(inputs)) == words(row), kind
        assert set(WORD.findall(targets)) == words(trained), kind
        if kind != "context only":
            assert set(WORD.findall(joined(tokenizer, [row]))) == words(row), kind


def test_a_joined_chat_is_the_text_of_transformers_to_its_last_message():
    tokenizer = byte_pairs(template=JOINS_ARGUMENTS)
    messages = [*chat("Go"), {"role": "assistant", "content": "", "tool_calls": [CALL]}, *chat("Thanks")]
    expected = tokenizer.apply_chat_template(messages, tools=TOOLS, tokenize=False) + "</s>"
    assert joined(tokenizer, [{"messages": messages, "tools": TOOLS}]) == expected
    assert joined(tokenizer, [{"messages": json.dumps(messages), "tools": json.dumps(TOOLS)}]) == expected


def test_the_system_column_arrives_by_every_route(tmp_path):
    tokenizer = numbers(template="{% for m in messages %}{{ m.content }} {% endfor %}")
    rows = [
        {"system": "50", "conversations": [{"from": "human", "value": "10"}, {"from": "gpt", "value": "11"}]}
    ]
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "saved")
    (tmp_path / "rows.jsonl").write_text(json.dumps(rows[0]))
    for name, load in [("saved", "disk"), ("saved", "streaming"), ("rows.jsonl", "streaming")]:
        arguments = training(tokenizer, tmp_path / name, content_field="conversations", load_dataset_fn=load)
        assert take(hf.create_train_batches(**arguments), 1)[0]["input_ids"] == [[1, 50, 10, 11]]
        assert replies(tokenizer, tmp_path / name) == ("50 10 11", "11 </s>")


def test_alpaca_rows_and_a_reply_that_is_only_context():
    tokenizer = byte_pairs(template=PLAIN)
    inputs, targets = replies(tokenizer, [{"instruction": "Colour?", "input": "lemon", "output": "yellow"}])
    assert "Colour?\n\nlemon" in inputs and targets == "yellow</s>\n"
    messages = chat("Tide?", "High.", "Sure?", "Low.")
    messages[1]["train"] = False
    assert replies(tokenizer, [{"messages": messages}])[1] == "Low.</s>\n"
    with pytest.raises(ValueError, match="Row 0: Reply 2 is marked as not trained"):
        joined(tokenizer, [{"messages": messages}])
    with pytest.raises(ValueError, match="Row 0: Its `labels` leave tokens out"):
        joined(tokenizer, [{"token_ids": [5, 6, 7], "labels": [-100, -100, 7]}])


def test_tools_take_their_own_template_or_are_refused_by_name():
    rows = [{"messages": chat("Go", "Done"), "tools": TOOLS}]
    for read in (joined, lambda *given: replies(*given)[0]):
        assert '"name": "weave"' in read(byte_pairs(template={"default": PLAIN, "tool_use": CHATML}), rows)
        with pytest.raises(ValueError, match=r"Row 0: .* leaves out the tool `weave`. Give the tokenizer"):
            read(byte_pairs(template=PLAIN), rows)


def test_a_sample_with_images_gets_its_system_prompt_a_stop_and_the_guard(tmp_path):
    folder, model = write_samples(tmp_path / "data", [(["red.png"], ["11"])]), save_processor(tmp_path / "m")
    (model / "chat_template.jinja").write_text(WITH_IMAGES.replace("</s> ", ""))
    [sample] = json.loads((folder / "samples.json").read_text())

    def batch(**columns):
        (folder / "samples.json").write_text(json.dumps([sample | columns]))
        options = {"checkpoint_dir": model, "data_layout": "padded_varlen"}
        return take(hf.prepare_multimodal_validation_batches({"path": folder, "block_size": 11}, **options))[
            0
        ]

    found = batch(system="50")
    assert found["input_ids"] == [[8, 50, 7, 81, 82, 80, 80, 81, 8, 11]]
    assert found["labels"] == [[-100] * 8 + [11, 2]]
    with pytest.raises(ValueError, match=r"Sample 0 of .* leaves out the tool `weave`. Give the processor"):
        batch(tools=TOOLS)

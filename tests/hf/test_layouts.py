"""Records as people have them, in every kind of file."""

import csv
import json
from pathlib import Path

import datasets
import pytest

from documents import config_of, opened, shown_with, stored, texts, write_jsonl
from support import cli
from toy_tokenizer import byte_pairs
from unified_trainer import InputError, load_config
from unified_trainer.jobs.data.describe import describe_data

TOY = {"tokenizer": "toy", "seq_len": 256}
shown = shown_with(**TOY)
ASKED, ANSWERED = {"role": "user", "content": "Tide?"}, {"role": "assistant", "content": "Low."}
TIDE = "<s>user\nTide?</s>\n<s>assistant\n[Low.</s>\n]"
FRENCH = "<s>system\nIn French.</s>\n"
WRITTEN_OUT = "### Instruction:\nName the\ncolour.\n### Input:\na lemon\n### Response:\nyellow"
SCHEMA = {"name": "tide"}
CALL = {"name": "tide", "arguments": '{"port": null}'}
CALLED = (
    '<s>tools\n[{"type": "function", "function": {"name": "tide"}}]</s>\n<s>user\nTide?</s>\n<s>assistant\n'
    '[{"name": "tide", "arguments": {"port": null}}</s>\n]<s>tool\n0.2</s>\n<s>assistant\n[Low.</s>\n]'
)
RECORDS = {
    "openai": (
        {
            "messages": [
                ASKED,
                {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": CALL}]},
                {"role": "tool", "tool_call_id": "a", "content": "0.2"},
                {"role": "assistant", "content": [{"type": "text", "text": "Low."}], "weight": 1},
            ],
            "tools": [{"type": "function", "function": SCHEMA}],
            "parallel_tool_calls": False,
        },
        CALLED,
    ),
    "earlier openai": (
        {
            "messages": [
                ASKED,
                {"role": "assistant", "content": None, "function_call": CALL},
                {"role": "function", "name": "tide", "content": "0.2"},
                ANSWERED,
            ],
            "functions": [SCHEMA],
        },
        CALLED,
    ),
    "sharegpt": (
        {
            "system": "In French.",
            "conversations": [{"from": "human", "value": "Tide?"}, {"from": "gpt", "value": "Low."}],
        },
        FRENCH + TIDE,
    ),
    "sharegpt with other speakers": (
        {"conversations": [{"from": "input", "value": "Tide?"}, {"from": "output", "value": "Low."}]},
        TIDE,
    ),
    "sharegpt with tools": (
        {
            "conversations": [
                {"from": "human", "value": "Tide?"},
                {"from": "function_call", "value": json.dumps(CALL)},
                {"from": "observation", "value": "0.2"},
                {"from": "gpt", "value": "Low."},
            ],
            "tools": json.dumps([{"type": "function", "function": SCHEMA}]),
        },
        CALLED,
    ),
    "alpaca": (
        {"instruction": "Name the colour.", "input": "a lemon", "output": "yellow", "text": WRITTEN_OUT},
        "<s>user\nName the colour.\n\na lemon</s>\n<s>assistant\n[yellow</s>\n]",
    ),
    "alpaca with more": (
        {
            "instruction": "Tide?",
            "input": "",
            "output": "Low.",
            "system": "In French.",
            "history": [["A", "B"]],
        },
        f"{FRENCH}<s>user\nA</s>\n<s>assistant\n[B</s>\n]{TIDE}",
    ),
    "strings": ({"prompt": "Tide?", "completion": "Low."}, TIDE),
    "lists": ({"prompt": [ASKED], "completion": [ANSWERED]}, TIDE),
    "question": ({"Question": "Tide?", "Answer": "Low."}, TIDE),
    "text and messages": ({"text": "Tide? Low.", "messages": [ASKED, ANSWERED]}, TIDE),
    "not trained": (
        {"messages": [ASKED, {"role": "assistant", "content": "High.", "train": False}, ASKED, ANSWERED]},
        f"<s>user\nTide?</s>\n<s>assistant\nHigh.</s>\n{TIDE}",
    ),
    "reply beside messages": ({"messages": [ASKED], "response": "Low."}, TIDE),
    "other speakers": ({"conversations": [ASKED | {"role": "Human"}, ANSWERED | {"role": "bing"}]}, TIDE),
    "two system prompts": (
        {"system": "French", "messages": [{"role": "system", "content": "In French."}, ASKED, ANSWERED]},
        FRENCH.replace("In", "French\n\nIn") + TIDE,
    ),
    "masks": ({"input_ids": [0, 69, 70, 71, 1], "loss_mask": [0.0, 0.0, 1.0, 1.0, 1.0]}, "<s>a[bc</s>]"),
    "labels": ({"input_ids": [0, 69, 70, 71, 1], "labels": [-100, -100, 70, 71, 1]}, "<s>a[bc</s>]"),
}


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    byte_pairs(adds_bos=True).save_pretrained("toy")


def rows(*records, name="a.jsonl"):
    return write_jsonl(Path(name), records)


@pytest.mark.parametrize("name", RECORDS)
def test_a_layout_is_recognised_in_every_kind_of_file(name):
    record, expected = RECORDS[name]
    table = datasets.Dataset.from_json(str(rows(record)))
    table.to_parquet("a.parquet")
    table.save_to_disk("saved")
    with Path("a.csv").open("w", newline="") as file:
        cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
        csv.writer(file).writerows([record, cells])
    for source in ("a.jsonl", "a.parquet", "saved", "a.csv", {"path": "saved", "streaming": True}):
        assert shown(source)[:1] == [expected], source


def test_one_file_may_mix_layouts_also_as_a_table():
    records, expected = zip(
        *(RECORDS[name] for name in ("alpaca", "strings", "sharegpt", "labels")), strict=True
    )
    columns = {name: [record.get(name) for record in records] for record in records for name in record}
    datasets.Dataset.from_dict(columns).to_parquet("a.parquet")
    assert shown(rows(*records)) == shown("a.parquet") == sorted(expected)


def test_a_record_without_a_reply_to_learn_is_counted_and_the_rest_is_read():
    path = rows(
        {"instruction": "Tide?", "input": float("nan"), "output": "Low.", "text": "Tide? Low."},
        {"instruction": "Tide?", "output": "", "text": "Tide? "},
        {"prompt": "Tide?", "completion": "High.", "label": False},
        {"messages": [ASKED, ANSWERED | {"content": None}]},
        {"messages": [ASKED, ANSWERED | {"masked": True}]},
    )
    assert shown(path) == [TIDE]
    assert describe_data(config_of(path, **TOY)).facts["dropped"] == 4


def test_the_config_of_init_finetune_needs_only_its_file_named():
    assert cli("init", "finetune").returncode == 0
    offline = "model={pretrained: null, lora: null, layers: 1, width: 16, heads: 2}", "data.tokenizer=toy"
    for record, _ in RECORDS.values():
        config = load_config("finetune.yaml", f"data.train={rows(*[record] * 20)}", *offline)
        assert describe_data(config).facts["dropped"] == 0


def test_named_fields_still_get_the_input_and_the_labels():
    record, expected = RECORDS["alpaca"]
    assert shown(rows(record), prompt_field="instruction", response_field="output") == [expected]
    path = rows({"input_ids": [1, 50, 60, 70, 80, 2], "labels": [-100, -100, -100, 70, 80, 2]})
    for named in ({}, {"content_field": "input_ids"}):
        assert opened(path, **named).feed.windows.counts.targets == 3
    assert stored(rows(*RECORDS["text and messages"][:1] * 2), content_field="text") == ["Tide? Low."] * 2


def test_padding_is_no_data_and_labels_for_every_token_are_plain_text():
    assert stored(rows(*[{"input_ids": [97, 98, 0, 0], "attention_mask": [1, 1, 0, 0]}] * 2)) == ["ab"] * 2
    whole, masked = ({"input_ids": [97, 98, 99], "labels": [first, 98, 99]} for first in (97, -100))
    assert (
        opened(rows(whole, whole)).feed.identity == opened(texts(Path("b.jsonl"), "abc", "abc")).feed.identity
    )
    assert shown(rows(whole, masked | {"completion_mask": [0, 0, 1]}), tokenizer="bytes") == [
        "a[bc]",
        "ab[c]",
    ]


def test_templates_over_columns_and_fields_for_each_source():
    rows({"City": "Brest", "day": 3, "tide": "Low."}, name="a.jsonl")
    rows({"q": "Tide?", "tide": "High."}, name="b.jsonl")
    rows(RECORDS["lists"][0] | {"talk": [ASKED, ANSWERED]}, name="c.jsonl")
    sources = [
        "a.jsonl",
        {"path": "b.jsonl", "prompt_field": "q"},
        {"path": "c.jsonl", "content_field": "talk"},
    ]
    assert shown(sources, prompt_template="{city} on {{{day}}}", response_template="It is {tide}") == [
        "<s>user\nBrest on {3}</s>\n<s>assistant\n[It is Low.</s>\n]",
        "<s>user\nTide?</s>\n<s>assistant\n[It is High.</s>\n]",
        TIDE,
    ]


def test_no_template_joins_a_pair_as_it_is():
    path = rows({"instruction": "Tide?", "output": "Low."})
    assert shown(path, chat_template="none") == ["<s>Tide?[Low.</s>]"]
    named = {"prompt_template": "Q: {instruction}{input}\nA: ", "response_field": "output"}
    assert shown(path, chat_template="none", **named) == ["<s>Q: Tide?\nA: [Low.</s>]"]
    with pytest.raises(InputError, match=r"line 1: Without a chat template, tools .*`data.drop=tools`"):
        shown(rows(RECORDS["openai"][0]), chat_template="none")


@pytest.mark.parametrize(
    ("record", "settings", "message"),
    [
        ({"chosen": "a"}, {}, "line 1: the record has no `text`, only `chosen`"),
        (
            {"q": "?", "a": "!"},
            {"prompt_template": "{qq}", "response_field": "a"},
            "has no `qq`, only `q`, `a`",
        ),
        (
            {},
            {"prompt_template": "{q", "response_field": "a"},
            "`data.prompt_template` is .* double any other",
        ),
        (
            {},
            {"prompt_template": "{q}"},
            "no effect without `data.response_field` or `data.response_template`",
        ),
        ({}, {"prompt_template": "{q}", "prompt_field": "q"}, "`data.prompt_field` and `prompt_template`"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, {}, "label 1 is 6, but its token is 5"),
        (
            {"input_ids": [5, 6, 7], "labels": [-100, 6]},
            {},
            "`labels` needs a whole number for each of the 3",
        ),
        ({"text": "The moon pulls.", "question": "Tide?", "answer": "Low."}, {}, "Say which to train on"),
        (
            {"instruction": "Sum up.", "text": "A long tale.", "output": "Short."},
            {},
            "`data.prompt_template=",
        ),
        ({"messages": [ASKED, ANSWERED, ASKED, ANSWERED | {"role": "gpt-4"}]}, {}, "4 is from `gpt-4`"),
        ({"messages": [ASKED | {"content": [{"type": "tool_result"}]}, ANSWERED]}, {}, "`tool_result`"),
        ({"prompt": "?", "completion": "!"}, {"validation_fraction": 0.05}, "all is held out"),
        ({"messages": [ASKED, ANSWERED | {"weight": 0.5}]}, {}, "`weight` of message 2 is 0.5"),
    ],
)
def test_what_cannot_be_read_is_named(record, settings, message):
    with pytest.raises(InputError, match=message):
        shown(rows(record), **settings)


def test_data_names_the_layout_and_the_unused_columns_and_needs_no_output_dir():
    rows({"Instruction": "Hi", "output": "Ho", "id": 1}, {"Instruction": "Hi", "output": "Ho", "grade": 2})
    datasets.Dataset.from_list([{"prompt": "Hi", "completion": "Ho", "url": "x"}]).to_parquet("b.parquet")
    Path("run.yaml").write_text(
        "model: {layers: 1, width: 16, heads: 2}\ndata: {train: [a.jsonl, b.parquet]}\n"
    )
    printed = cli("data", "run.yaml", "data.prompt_field=null").stdout
    assert "layout     Alpaca\n  not used   `id`, `grade`\n" in printed
    assert "layout     prompt and completion\n  not used   `url`\n" in printed
    assert not Path("runs").exists()


def test_a_line_end_can_be_typed_in_an_override():
    Path("run.yaml").write_text("output_dir: run\nmodel: {layers: 1, width: 16, heads: 2}\n")
    overrides = ("data.train=a.jsonl", r"data.prompt_template={a}\n{b}", "data.response_field=c")
    assert load_config("run.yaml", *overrides).data.prompt_template == "{a}\n{b}"


def test_a_portable_store_knows_its_templates():
    named = {"prompt_template": "<{q}>", "response_field": "a"}
    describe_data(config_of(rows({"q": "?", "a": "!"}), **named), Path("store"))
    assert config_of("store").data.prompt_template == "<{q}>"
    assert describe_data(config_of("store")).facts["sources"][0]["layouts"] == {"prompt and response": 1}
    with pytest.raises(InputError, match="made with another `content_field`, or another field or template"):
        opened("store", **named | {"prompt_template": "{q}"})

"""`generate --input`, and `generate` in Python."""

import csv
import datetime
import gzip
import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import datasets
import pytest
from filelock import FileLock
from typer.testing import CliRunner

from documents import write_jsonl
from support import FIXTURES
from toy_tokenizer import CHATML, byte_pairs
from unified_trainer import InputError, generate
from unified_trainer.cli import app
from unified_trainer.config.data import DataConfig
from unified_trainer.config.record_fields import RecordFields
from unified_trainer.data.chats.formatter import ChatFormatter
from unified_trainer.data.readers.whole import whole_record
from unified_trainer.data.tokenizing.loading import load_tokenizer
from unified_trainer.generation.output import CompletionsFile
from unified_trainer.generation.prompts import Prompter
from unified_trainer.generation.records import PromptReader

pytestmark = pytest.mark.skipif(not find_spec("mlx"), reason="needs the mlx extra")
RUN = FIXTURES / "v1" / "run"
RECORDS = [
    {"id": f"00{at}", "prompt": text} for at, text in enumerate(["the", 'a "b",\nc', "é", "the", "red"])
]
OPTIONS = {"max_tokens": 4, "backend": "mlx"}


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(Path("in.jsonl"), RECORDS)


def written(source="in.jsonl", output="out.jsonl", model=RUN, **options):
    generate(model, input=source, output=output, **OPTIONS | options)
    return [json.loads(line) for line in Path(output).read_text(encoding="utf-8").splitlines()]


@pytest.fixture(scope="module")
def expected():
    texts = generate(RUN, [record["prompt"] for record in RECORDS], seed=1, batch_size=1, **OPTIONS)
    assert texts[0] == generate(RUN, "the", seed=1, **OPTIONS) != texts[3]
    return [record | {"completion": text} for record, text in zip(RECORDS, texts, strict=True)]


def test_every_format_gives_the_same_records_in_order(expected):
    with Path("in.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([RECORDS[0], *(record.values() for record in RECORDS)])
    Path("in.json.gz").write_bytes(gzip.compress(json.dumps({"data": RECORDS}, indent=1).encode("utf-16")))
    (table := datasets.Dataset.from_list(RECORDS)).to_parquet("in.parquet")
    table.save_to_disk("saved")
    for size, source in enumerate(["in.jsonl", "in.csv", "in.json.gz", "in.parquet", "saved"], 2):
        assert written(source, f"{size}.jsonl", seed=1, batch_size=size) == expected
    for data in (table, table.with_format("numpy"), table.to_pandas()):
        assert generate(RUN, data, seed=1, **OPTIONS) == [record["completion"] for record in expected]
    assert not list(Path().glob("*.partial"))


def test_the_command_takes_a_field_and_stops(expected):
    write_jsonl(Path("q.jsonl"), [{"Question": record["prompt"]} for record in RECORDS])
    stop = expected[0]["completion"][1:3]
    options = [
        "--input=q.jsonl",
        "--output=new/o.jsonl",
        "--prompt-field=question",
        f"--stop={stop}",
        "--seed=1",
    ]
    CliRunner().invoke(
        app, ["generate", str(RUN), *options, "--max-tokens=4", "--backend=mlx"], catch_exceptions=False
    )
    assert [json.loads(line) for line in Path("new/o.jsonl").read_bytes().splitlines()] == [
        {"Question": record["prompt"], "completion": record["completion"].partition(stop)[0]}
        for record in expected
    ]


def test_nothing_of_a_record_is_lost_and_each_line_is_plain_json():
    record = {"prompt": "a", "completion": "\x1b\x9b\u2028", "on": datetime.date(2020, 1, 2), "none": None}
    datasets.Dataset.from_list([record | {"score": float("nan")}]).to_parquet("in.parquet")
    [line] = written("in.parquet")
    assert Path("out.jsonl").read_text(encoding="utf-8").removesuffix("\n").isprintable()
    del line["completion"]
    assert line == {"prompt": "a", "original_completion": record["completion"], "on": "2020-01-02"} | {
        "none": None,
        "score": None,
    }


def interrupt(monkeypatch, after, **options):
    add = CompletionsFile.add

    def add_or_stop(file, *arguments):
        if file.count == after:
            raise KeyboardInterrupt
        add(file, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CompletionsFile, "add", add_or_stop)
        written(**options)
    assert not Path("out.jsonl").exists()
    return Path("out.jsonl.partial")


def test_it_goes_on_with_the_seed_that_it_drew_and_past_a_torn_line(monkeypatch):
    folder = interrupt(monkeypatch, after=2)
    seed = json.loads((folder / "job.json").read_text())["seed"]
    lines = (folder / "records.jsonl").read_bytes().replace(b'"000"', b'"old"', 1)
    (folder / "records.jsonl").write_bytes(lines + b'{"id": "002", "pro')
    first, *others = written(output="whole.jsonl", seed=seed)
    assert written(batch_size=2) == [first | {"id": "old"}, *others]
    assert not folder.exists()


def test_it_does_not_go_on_with_another_job(monkeypatch):
    folder = interrupt(monkeypatch, after=2)
    before = (folder / "records.jsonl").read_bytes()
    write_jsonl(Path("other.jsonl"), RECORDS[::-1])
    changes = {"`--input`": {"source": "other.jsonl"}, "`--top-k`, `--seed`": {"seed": 1, "top_k": 2}}
    for named, options in (changes | {"`MODEL`": {"model": FIXTURES / "sharded-v1"}}).items():
        with pytest.raises(InputError, match=f"partial was begun with another {named}. Remove"):
            written(**options)
    with FileLock(folder / ".lock"), pytest.raises(InputError, match="Another process is writing"):
        written()
    assert (folder / "records.jsonl").read_bytes() == before


def test_a_stored_partial_output_goes_on():
    shutil.copytree(FIXTURES / "completions-v1", ".", dirs_exist_ok=True)
    assert written() == [json.loads(line) for line in Path("unbroken.jsonl").read_bytes().splitlines()]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": ', "not valid JSON"),
        ('{"text": "a"}', "the record has no `prompt`, `messages` or `question`, only `text`. Name yours"),
        ('{"prompt": "a", "image": "a.png"}', "the record has `image`, but only text"),
        ('{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}', "a message holds more than text"),
        ('{"prompt": null}', "`prompt` is empty"),
        ('{"prompt": {"a": 1}}', "`prompt` is .* Give a text"),
        ('{"messages": [{"role": "assistant", "content": "a"}]}', "`messages` is empty"),
        (json.dumps({"prompt": "a" * 999}), "the prompt has 999 tokens, and the model sees only 16"),
    ],
)
def test_a_bad_record_is_named_before_anything_is_written(line, message):
    Path("in.jsonl").write_text(f'{{"prompt": "a"}}\n\n{line}\n')
    with pytest.raises(InputError, match=f"^in.jsonl, line 3: {message}"):
        written()
    assert [path.name for path in Path().iterdir()] == ["in.jsonl"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input": "in.jsonl", "output": "in.jsonl"}, "exists, and is never overwritten"),
        ({"input": "in.jsonl", "output": "out.csv"}, "Name it .jsonl"),
        ({"input": "in.jsonl", "output": "in.jsonl/out.jsonl"}, "cannot be written"),
        ({"input": "in.jsonl"}, "go together"),
        ({}, "Give either"),
        ({"prompt": "a", "prompt_field": "q"}, "`--prompt-field` is for `--input`"),
        ({"prompt": Path("in.jsonl")}, "A file goes in `input`"),
        ({"prompt": ["a", 3]}, r"prompt\[1\]: a record is"),
        ({"prompt": "a", "top_k": 2.5}, "`top_k` is 2.5"),
        ({"prompt": "a", "chat": "no"}, "`chat` is 'no'"),
        ({"input": ".", "output": "out.jsonl"}, "where it would be read"),
        ({"prompt": "a", "stop": ""}, "stop string is empty"),
        ({"prompt": "a", "precision": "int8"}, "`--precision` is 'int8'"),
    ],
)
def test_bad_options_are_refused(options, message):
    before = Path("in.jsonl").read_bytes()
    with pytest.raises(InputError, match=message):
        generate(RUN, **options)
    assert Path("in.jsonl").read_bytes() == before


def say(role, content):
    return {"role": role, "content": content}


EARLIER = [say("user", "Tide?"), say("assistant", "Low."), say("user", "Now?")]


@pytest.mark.parametrize(
    ("record", "template", "messages"),
    [
        ({"prompt": "Tide?"}, None, [say("system", "Hush."), say("user", "Tide?")]),
        ({"prompt": "Tide?", "system": "Sing."}, None, [say("system", "Sing."), say("user", "Tide?")]),
        ({"prompt": EARLIER}, "Q: {q}", [say("system", "Hush."), *EARLIER]),
        (
            {"messages": json.dumps([*EARLIER, say("assistant", "High.")])},
            None,
            [say("system", "Hush."), *EARLIER],
        ),
        (
            {"question": "Tide?", "context": "Noon."},
            None,
            [say("system", "Hush."), say("user", "Tide?\n\nNoon.")],
        ),
        ({"prompt": "Tide?"}, "Q: {q}", [say("system", "Hush."), say("user", "Q: Tide?")]),
        ({"q": "Tide?", "at": 6}, "{at}: {q}", [say("system", "Hush."), say("user", "6: Tide?")]),
    ],
)
def test_a_record_is_asked_as_transformers_would_ask_its_messages(record, template, messages):
    (theirs := byte_pairs(template=CHATML)).save_pretrained("toy")
    tokenizer = load_tokenizer("toy")
    turns = ChatFormatter(tokenizer, DataConfig())
    prompter = Prompter(
        tokenizer, tokenizer.size, None, turns, "Hush.", PromptReader(RecordFields(prompt_template=template))
    )
    asked = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert prompter.of_record(whole_record(record, ["prompt"], Path("in.jsonl"), 1))[0].tokens == asked

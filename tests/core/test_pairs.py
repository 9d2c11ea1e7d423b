"""Preference pairs under the byte tokenizer, where a token is a character."""

import csv
import itertools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from documents import config_of, opened, write_jsonl
from unified_trainer import InputError
from unified_trainer.cli.checks import data_command
from unified_trainer.config.data import DataConfig
from unified_trainer.data.cached_records import as_source
from unified_trainer.data.corpus import concat_rows, open_corpus, open_evaluation
from unified_trainer.data.reading import SourceReader
from unified_trainer.data.seq_len import choose_seq_len
from unified_trainer.data.tokenizing.tokenizer import ByteTokenizer

TIDE = {"prompt": "Tide?", "chosen": " Low.", "rejected": " Lost."}
SHOWN = ("Tide?[ Low.]", "Tide?[ Lost.]")
TALK = "\n\nHuman: Tide?\n\nAssistant:"


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def file_of(*records, name="a.jsonl"):
    return write_jsonl(Path(name), records)


def reader_of(train, **data):
    config = DataConfig(train=train, cache_dir="cache", **data)
    return SourceReader(config, ByteTokenizer(), 0, reads_pairs=True)


def rows_of(train, **data):
    return concat_rows(open_corpus(reader_of(train, **data))[0])


def shown(rows):
    """Return the two texts of each pair, with what is trained on in brackets."""

    def marked(side):
        runs = itertools.groupby(zip(side.tokens.tolist(), side.trained, strict=True), lambda pair: pair[1])
        texts = ((bytes(token for token, _ in run).decode(), flag) for flag, run in runs)
        return "".join(f"[{text}]" if flag else text for text, flag in texts)

    return [tuple(map(marked, pair)) for pair in rows.segments(np.arange(len(rows)))]


@pytest.mark.parametrize(
    ("record", "settings"),
    [
        (TIDE | {"score": 3, "label": False}, {}),
        ({"Question": "Tide?", "Chosen": " Low.", "rejected ": " Lost."}, {}),
        ({"instruction": "Tide?", "input": "", "chosen": " Low.", "rejected": " Lost."}, {}),
        ({"q": "Tide", "chosen": " Low.", "rejected": " Lost."}, {"prompt_template": "{q}?"}),
        (
            {"q": "Tide?", "good": " Low.", "bad": " Lost."},
            {"prompt_field": "q", "chosen_field": "good", "rejected_field": "bad"},
        ),
        ({"chosen": "Tide? Low.", "rejected": "Tide? Lost."}, {}),
    ],
)
def test_each_layout_gives_the_same_pair(record, settings):
    assert shown(rows_of(file_of(record), **settings)) == [SHOWN]


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"),
    [
        (TALK, " Low.", " High."),
        (f"{TALK} It", " is low.", " isn't."),
        (f"{TALK} It is", " low.", " low. And so on."),
        ("潮は", "低い", "高い"),
    ],
)
def test_whole_texts_are_cut_before_the_word_in_which_they_differ(prompt, chosen, rejected):
    rows = rows_of(file_of({"chosen": prompt + chosen, "rejected": prompt + rejected}))
    assert shown(rows) == [(f"{prompt}[{chosen}]", f"{prompt}[{rejected}]")]


def test_every_format_and_records_in_memory_give_the_same_rows():
    Path("a.json").write_text(json.dumps({"data": [TIDE]}))
    with Path("a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([TIDE, TIDE.values()])
    in_memory = as_source([TIDE], "train_data", DataConfig(cache_dir="cache"))
    assert len({rows_of(path).identity for path in (file_of(TIDE), "a.json", "a.csv", in_memory)}) == 1
    assert shown(rows_of(["a.json", "a.csv"])) == [SHOWN, SHOWN]


def test_pairs_that_prefer_nothing_are_dropped_and_counted():
    changes = [{"rejected": " Low."}, {"chosen": ""}, {"rejected": " \n"}, {"chosen": None}, {"prompt": ""}]
    useless = [TIDE | change for change in changes]
    counts = rows_of(file_of(*useless, TIDE)).counts
    assert counts.dropped == {"with identical replies": 1, "with an empty reply": 3, "without a prompt": 1}
    assert (counts.documents, counts.tokens, counts.targets) == (1, 21, 11)
    with pytest.raises(InputError, match="nothing to learn from: dropped 1 with identical replies, 3 with"):
        rows_of(file_of(*useless))
    whole = [{"chosen": f"{TALK} Low.", "rejected": TALK + end} for end in ("", " ", " Low.", " No.")]
    assert rows_of(file_of(*whole)).counts.dropped == {"with an empty reply": 2, "with identical replies": 1}


def test_a_row_limits_each_side_and_a_pair_is_cut_or_dropped_whole():
    late = {"chosen": " Low, at two.", "rejected": " Low, at six."}
    path = file_of(TIDE, TIDE | {"rejected": " High, I think."}, TIDE | late, TIDE | {"prompt": "?" * 11})
    dropping = rows_of(path, seq_len=10, overlong="drop")
    assert (shown(dropping), dropping.counts.dropped) == ([SHOWN], {"longer than a row": 3})
    cutting = rows_of(path, seq_len=10, overlong="truncate")
    assert shown(cutting) == [SHOWN, ("Tide?[ Low.]", "Tide?[ High,]")]
    assert cutting.counts.dropped == {
        "with identical replies within a row": 1,
        "with no reply within a row": 1,
    }
    assert (cutting.counts.cut, cutting.identity != dropping.identity) == ({"short": 1}, True)
    with pytest.raises(InputError, match="line 2: the prompt and a reply have 20 tokens"):
        rows_of(path, seq_len=10, overlong="error")
    with pytest.raises(InputError, match="3 of the 4 examples"):
        rows_of(path, seq_len=10)
    assert (
        choose_seq_len(reader_of(file_of(TIDE | {"chosen": "a" * 150, "rejected": "b" * 140})), None) == 192
    )


def test_whole_pairs_are_held_out():
    Path("a.json").write_text(json.dumps([TIDE | {"prompt": str(number)} for number in range(5)]))
    train, held_out = open_corpus(reader_of("a.json", validation_fraction=0.25))
    assert [chosen[0] + rejected[0] for chosen, rejected in shown(train[0].rows)] == ["00", "11", "22"]
    assert shown(held_out[0].rows) == [("3[ Low.]", "3[ Lost.]"), ("4[ Low.]", "4[ Lost.]")]
    assert held_out[0].known_tokens.tobytes() == b"3 Low.3 Lost.4 Low.4 Lost."


def test_pairs_and_examples_of_one_file_have_stores_of_their_own():
    path = file_of(TIDE | {"completion": " Flood."})
    assert opened(path).feed.windows.counts.targets == len(" Flood.")
    assert shown(rows_of(path)) == [SHOWN]
    assert shown(rows_of(path, chosen_field="rejected", rejected_field="chosen")) == [SHOWN[::-1]]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            {"prompt": "?", "chosen": "a"},
            "the record has no `rejected`, only `prompt`, `chosen`.*rejected_field",
        ),
        ({"chosen": "It is.", "rejected": "It was."}, "the record has no prompt, but earlier ones do"),
        (TIDE | {"chosen": 0.5}, "`chosen` is .*Give a text"),
        (TIDE | {"chosen": ["a", "b"]}, "`chosen` is a list, but not of messages"),
        (TIDE | {"chosen": "[{'role': 'assistant', 'content': 'a'}]"}, "`chosen` is a text that is not JSON"),
        (TIDE | {"rejected": [{"role": "assistant"}]}, "`rejected`: Message 1 is"),
        (TIDE | {"images": ["a.png"]}, "the record has `images`"),
    ],
)
def test_a_bad_record_is_named_with_its_line(record, message):
    with pytest.raises(InputError, match=f"a.jsonl, line 2: {message}"):
        rows_of(file_of(TIDE, record))


@pytest.mark.parametrize(
    ("train", "settings", "message"),
    [
        ("a.txt", {}, "a.txt is plain text, but the objective needs pairs"),
        ("a.bin", {}, "a.bin is a token file"),
        ("a.csv", {}, "no column `chosen` or `rejected`, only `a`, `b`.*`data.chosen_field`"),
        ("query.jsonl", {}, "no prompt, only `query`.*`data.prompt_field`"),
        ("a.jsonl", {"prompt_field": "q"}, "the record has no `q`"),
        ({"path": "a.jsonl", "streaming": True}, {}, "`streaming`"),
        ({"path": "a.jsonl", "weight": 2}, {}, "`weight`"),
        ({"path": "a.jsonl", "content_field": "chosen"}, {}, "`content_field`, which has no effect"),
        ("a.jsonl", {"packing": False}, "`data.packing` has no effect on pairs"),
        ("a.jsonl", {"prompt_field": "prompt", "response_field": "chosen"}, "`data.response_field` has no"),
    ],
)
def test_what_pairs_cannot_have_is_refused_by_name(train, settings, message):
    file_of(TIDE)
    file_of({"query": "Tide?", "chosen": "Low.", "rejected": "High."}, name="query.jsonl")
    for name in ("a.txt", "a.bin", "a.csv"):
        Path(name).write_text("a,b\n1,2\n")
    with pytest.raises(InputError, match=message):
        rows_of(train, **settings)


def test_data_shows_the_prompt_once_and_both_replies(capsys):
    file_of(TIDE, TIDE | {"chosen": ""})
    config = Path("c.yaml")
    model = "model: {layers: 1, width: 16, heads: 2}\n"
    config.write_text(model + "objective: {type: dpo}\ndata: {train: a.jsonl, cache_dir: cache}")
    data_command(config)
    printed = " ".join(capsys.readouterr().out.split())
    assert "pairs 1 tokens 21 targets 11 dropped 1 (1 with an empty reply)" in printed
    assert printed.endswith("prompt Tide? chosen [[ Low.]] rejected [[ Lost.]]")
    data_command(config, as_json=True)
    facts = json.loads(capsys.readouterr().out)
    assert facts["samples"][0]["rejected"] == [{"text": " Lost.", "trained": True}]
    assert [spread["max"] for spread in facts["sources"][0]["part_lengths"].values()] == [5, 5, 6]
    with pytest.raises(InputError, match="`-o` writes no store of pairs"):
        data_command(config, out=Path("store"))


def test_a_prompt_needs_a_response_wherever_single_examples_are_read():
    reader = replace(reader_of(file_of(TIDE), prompt_field="prompt"), reads_pairs=False)
    with pytest.raises(
        InputError, match=r"`data\.prompt_field` has no effect without `data\.response_field`"
    ):
        open_evaluation(reader, reader.config.sources("train"), "data.validation")


def test_supervised_tuning_points_to_dpo():
    Path("a.csv").write_text("chosen,rejected\na,b\n")
    asked = {"conversations": [{"from": "human", "value": "?"}], "chosen": "a", "rejected": "b"}
    for path in (file_of(TIDE), "a.csv", file_of(asked, name="b.jsonl")):
        with pytest.raises(InputError, match=r"a run with `objective\.type: dpo`"):
            opened(path, chat_template="none")
    with pytest.raises(InputError, match=r"`data\.chosen_field` is for preference pairs"):
        config_of("a.jsonl", chosen_field="good")

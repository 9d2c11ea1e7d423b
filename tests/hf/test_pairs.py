"""Preference pairs under chat templates and a tokenizer that merges characters."""

import csv
import json
from pathlib import Path

import datasets
import numpy as np
import pytest

from documents import write_jsonl
from toy_tokenizer import CHATML, CUTS_REASONING, byte_pairs
from unified_trainer import InputError
from unified_trainer.config.data import DataConfig
from unified_trainer.data.corpus import open_corpus
from unified_trainer.data.reading import SourceReader
from unified_trainer.data.tokenizing.loading import load_tokenizer


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


ASKED, LOW, HIGH = user("Tide?"), assistant("Low."), assistant("High.")
SYSTEM = {"role": "system", "content": "Be brief."}
EARLIER = [user("Hi"), assistant("Ho")]
PROMPT = "<s>user\nTide?</s>\n<s>assistant\n"
REPLIES = ("[Low.</s>\n]", "[High.</s>\n]")
TEXTS = {"chosen": "Low.", "rejected": "High."}
LISTS = {"chosen": [LOW], "rejected": [HIGH]}
WHOLE = {"chosen": [ASKED, LOW], "rejected": [ASKED, HIGH]}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    byte_pairs(adds_bos=True).save_pretrained(folder)
    return load_tokenizer(str(folder), [])


@pytest.fixture
def read(tokenizer, tmp_path, monkeypatch):
    """A function that opens a file, or some records, as pairs."""
    monkeypatch.chdir(tmp_path)

    def source(*records, **data):
        path = records[0] if isinstance(records[0], str) else write_jsonl(Path("a.jsonl"), records)
        config = DataConfig(train=path, cache_dir="cache", seq_len=256, **data)
        return open_corpus(SourceReader(config, tokenizer, 0, reads_pairs=True))[0][0]

    return source


@pytest.fixture
def shown(read, tokenizer):
    """A function that gives the two texts of the first pair, with what is trained on in brackets."""

    def marked(side):
        parts = np.split(side.tokens, np.flatnonzero(np.diff(side.trained)) + 1)
        texts = (tokenizer.decode(part.tolist()) for part in parts)
        return "".join(f"[{text}]" if index % 2 else text for index, text in enumerate(texts))

    return lambda *records, **data: list(map(marked, read(*records, **data).rows.segments(np.arange(1))[0]))


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Tide?", **TEXTS},
        {"prompt": [ASKED], **TEXTS},
        {"prompt": "Tide?", **LISTS},
        {"prompt": [ASKED], **LISTS},
        WHOLE,
        {"prompt": [ASKED], **WHOLE},
        {"prompt": "Tide? ", **WHOLE, "messages": [ASKED, LOW], "score_chosen": 8.0},
        {"messages": [ASKED, LOW], **TEXTS},
        {
            "conversations": [{"from": "human", "value": "Tide?"}],
            "chosen": {"from": "gpt", "value": "Low."},
            "rejected": {"from": "gpt", "value": "High."},
        },
    ],
)
def test_each_layout_gives_the_same_pair_in_jsonl_and_in_csv(shown, record):
    with Path("a.csv").open("w", newline="") as file:
        cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
        csv.writer(file).writerows([record, cells])
    assert shown(record) == shown("a.csv") == [PROMPT + reply for reply in REPLIES]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [SYSTEM, *EARLIER, ASKED], **LISTS},
        {"prompt": [SYSTEM], **{name: [*EARLIER, *side] for name, side in WHOLE.items()}},
        {"prompt": "Hi", **{name: [SYSTEM, *EARLIER, *side] for name, side in WHOLE.items()}},
        {"system": "Be brief.", "history": [["Hi", "Ho"]], "instruction": "Tide?", **TEXTS},
    ],
)
def test_earlier_replies_are_only_context(shown, read, record):
    before = "<s>system\nBe brief.</s>\n<s>user\nHi</s>\n<s>assistant\nHo</s>\n"
    assert shown(record) == [before + PROMPT + reply for reply in REPLIES]
    findings = read(record).findings
    assert (findings.system_prompt, findings.stop_ids) == ("Be brief.", {1})
    assert set(findings.notes.values()) <= {1}


def test_parquet_gives_the_same_pair(shown):
    datasets.Dataset.from_list([{"prompt": "Tide?", **WHOLE}]).to_parquet("a.parquet")
    assert shown("a.parquet") == [PROMPT + reply for reply in REPLIES]


def test_a_reply_of_several_turns_trains_only_those_of_the_assistant(shown):
    call = assistant("") | {"tool_calls": [{"name": "tide", "arguments": {}}]}
    turns = [call, {"role": "tool", "content": "0.2"}, LOW]
    before = '<s>tools\n[{"name": "tide"}]</s>\n' + PROMPT
    called = '[{"name": "tide", "arguments": {}}</s>\n]<s>tool\n0.2</s>\n<s>assistant\n'
    record = {"prompt": [ASKED], "chosen": turns, "rejected": [HIGH], "tools": [{"name": "tide"}]}
    assert shown(record) == [before + called + REPLIES[0], before + REPLIES[1]]


def test_texts_without_a_template_get_bos_and_eos_once(shown):
    expected = ["<s>Tide?[ Low.</s>]", "<s>Tide?[ High.</s>]"]
    assert shown({"chosen": "Tide? Low.", "rejected": "Tide? High."}) == expected
    record = {"prompt": "<s>Tide?", "chosen": " Low.</s>", "rejected": " High."}
    assert shown(record, chat_template="none") == expected


def test_both_replies_start_at_a_token_that_one_shares_with_the_prompt(shown):
    record = {"prompt": "a red th", "chosen": "read", "rejected": "!"}
    assert shown(record, chat_template="none") == ["<s>a red[ thread</s>]", "<s>a red[ th!</s>]"]


def test_replies_that_the_template_shows_alike_are_dropped(read):
    useless = [[LOW], [assistant("Low. ")], [assistant(" ")], [assistant(None)], [], None]
    records = [{"prompt": [ASKED], "chosen": [LOW], "rejected": other} for other in (*useless, [HIGH])]
    records += [WHOLE | {"rejected": other} for other in ([ASKED, LOW], [ASKED], None)]
    trims = CHATML.replace("message.content", "message.content | trim")
    counts = read(*records, chat_template=trims).rows.counts
    assert (counts.documents, counts.dropped) == (1, {"with identical replies": 3, "with an empty reply": 6})


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (WHOLE | {"rejected": [user("Wind?"), HIGH]}, "have different prompts: they differ in message 1"),
        (WHOLE | {"rejected": "High."}, "have different prompts"),
        (WHOLE | {"prompt": "Wind?"}, "start with another prompt than `prompt`"),
        (LISTS, "has no prompt"),
        ({"messages": [ASKED, assistant("Other.")], **TEXTS}, "`messages` ends with a reply"),
    ],
)
def test_a_pair_needs_one_prompt(read, record, message):
    with pytest.raises(InputError, match=f"a.jsonl, line 1: .*{message}"):
        read(record)


def test_several_turns_are_refused_under_a_template_that_rewrites_them(read):
    turns = [assistant("<think>Hm.</think>Where?"), user("Here."), LOW]
    records = [{"prompt": [ASKED], "chosen": turns, "rejected": [HIGH]}, WHOLE]
    with pytest.raises(InputError, match=r"line 1: A reply has several turns.*`data\.drop=records`"):
        read(*records, chat_template=CUTS_REASONING)
    counts = read(*records, chat_template=CUTS_REASONING, drop="records").rows.counts
    assert (counts.documents, counts.dropped) == (1, {"that the template cannot show": 1})

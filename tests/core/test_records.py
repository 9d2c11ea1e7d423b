"""Data files as people save them."""

import codecs
import csv
import gzip
import io
import json
from pathlib import Path

import numpy as np
import pytest

from documents import opened, stored, texts, write_jsonl
from unified_trainer import InputError
from unified_trainer.config.data import DataConfig
from unified_trainer.data.corpus import open_corpus
from unified_trainer.data.readers import base, delimited, json_text
from unified_trainer.data.readers.records import read_records
from unified_trainer.data.reading import SourceReader
from unified_trainer.data.seq_len import choose_seq_len
from unified_trainer.data.tokenizing.tokenizer import ByteTokenizer
from unified_trainer.utils import encoding

TEXTS = ["null", "NA", "None", "007", "1e3", 'Ça, "va";\tbien\nmerci\u2028!', " two "]
JSONL = "".join(
    json.dumps({"id": at, "text": text, "meta": {str(at): 1}}, ensure_ascii=False) + "\n"
    for at, text in enumerate(TEXTS)
)


def table(delimiter=",", header=("id", "text"), **options):
    csv.writer(out := io.StringIO(), delimiter=delimiter, **options).writerows([header, *enumerate(TEXTS)])
    return out.getvalue()


FORMS = {
    "a.jsonl": JSONL.encode(),
    "windows.JSONL": codecs.BOM_UTF8 + ("\n" + JSONL.replace("}\n", "}\n \n")).replace("\n", "\r\n").encode(),
    "wide.ndjson": JSONL.replace('"text"', '"Text"').rstrip("\n").encode("utf-16"),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.jsonl.zst": encoding.zstd.compress(JSONL.encode()),
    "lines.json": JSONL.encode(),
    "array.json": json.dumps([{"text": text} for text in TEXTS], indent=2).encode(),
    "texts.json": json.dumps(TEXTS).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": [{"text": text} for text in TEXTS]}).encode(),
    "a.csv": table().encode(),
    "quoted.csv": table(quoting=csv.QUOTE_ALL).encode("utf-16"),
    "semicolons.csv": ("sep=;\nMy texts;\n;\n" + table(";", ("ID", " TEXT ")) + ";\n\n").encode("utf-8-sig"),
    "a.tsv.gz": gzip.compress(table("\t").encode()),
}


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("chunk", [3, 1 << 20])
@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_same_texts(name, chunk, monkeypatch):
    monkeypatch.setattr(encoding, "_CHUNK_BYTES", chunk)
    Path(name).write_bytes(FORMS[name])
    assert stored(name) == TEXTS


def test_a_tsv_file_may_know_no_quoting():
    Path("a.tsv").write_text('text\tid\n"Hi," she said\t1\n"so\t2\n')
    assert stored("a.tsv") == ['"Hi," she said', '"so']


def test_records_gain_no_keys_of_others():
    path = write_jsonl(Path("a.jsonl"), [{"meta": {"a": 1}}, {"meta": {"b": 2}}])
    assert [record.values for record in read_records(path, ["meta"])] == [
        {"meta": {"a": 1}},
        {"meta": {"b": 2}},
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "ab"}\n\n{"text": "cut', "line 3: not valid JSON"),
        (
            "a.jsonl",
            '{"text": "ab"}\n{"body": "ab"}',
            "line 2: the record has no `text`, only `body`.*content_field",
        ),
        ("a.jsonl", '{"text": 1.50}', "line 1: `text` is a value of type float"),
        ("a.jsonl", '{"Text": "a", "TEXT": "b"}', "line 1: `Text`, `TEXT` could each be `text`"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: .*surrogate"),
        ("a.jsonl", "7", "line 1: a record is a value of type int"),
        ("a.jsonl", "\n" + "[" * 101 + "]" * 101, "line 2: .*more than 100 levels"),
        ("a.jsonl", '{"text":' * 100_000, "line 1: .*more than 100 levels"),
        ("a.jsonl", '{"text": ""}\n{"text": null}', "nothing to learn from: dropped 2 empty"),
        ("a.jsonl", "", "nothing to learn from"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}]}', "line 1: .*`data.chat_template`"),
        ("a.json", '[\n{"text": "ab"},\n{"text": \'a\'}\n]', "line 3: not valid JSON"),
        ("a.json", '[{"text": "ab"}\n', "line 2: .*cut off"),
        ("a.csv", "body,type\nfirst,text\nsecond,code", "no column `text`.*only `body`, `type`"),
        ("a.tsv", 'id\ttext\n1\t"Hi\n2\tis 5"\n3\tab', "3 records if its quotes are text, and 2"),
        ("a.json", '{"data": [{"text": "ab"}, {"text": 1.5}]}', "item 2: `text` is"),
        ("a.csv", "id,body\n1,ab", "no column `text`.*only `id`, `body`"),
        ("a.csv", 'text,id\n"a\nb",1\nHello, you,2', "line 4: it has 3 cells, but the header has 2"),
        ("a.csv", 'text\nab\n"open\nfor ever', "line 3: its quotes do not pair up"),
        ("a.csv", "text\nab\ncaf\xe9 au lait", "line 3: not valid UTF-8.*cp1252"),
        (
            "a.jsonl.gz",
            gzip.compress(JSONL.encode(), mtime=0)[:-20].decode("latin-1"),
            "cannot be decompressed",
        ),
        (
            "a.jsonl.zst",
            encoding.zstd.compress(JSONL.encode())[:-5].decode("latin-1"),
            "cannot be decompressed",
        ),
        ("a.xlsx", "PK", "format that is not read"),
        ("a.bin", "\x05\x00\x00\x02\x01\x00", "token 2: as uint16 it is 512"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_record_is_named_by_file_and_line(name, content, message):
    Path(name).write_bytes(content.encode("latin-1"))
    with pytest.raises(InputError, match=rf"`data.train`: {name}.*{message}"):
        opened(name)


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", '"ab"\n"'), ("a.json", '["ab",\n"'), ("a.csv", "text\n")]
)
def test_a_record_has_a_limit(name, start, monkeypatch):
    for module in (base, delimited, json_text):
        monkeypatch.setattr(module, "MAX_RECORD", 1 << 20)
    Path(name).write_text(start + "a" * 2**23)
    with pytest.raises(InputError, match="line 2: a record is longer than 1 million characters"):
        opened(name)


def test_a_slip_in_a_large_json_file_is_no_long_record(monkeypatch):
    monkeypatch.setattr(json_text, "MAX_RECORD", 1 << 20)
    Path("a.json").write_text('["ab",\n{"text": "a"\n"id": 1},\n' + '"ab",' * 2**20 + "]")
    with pytest.raises(InputError, match="line 3: not valid JSON"):
        opened("a.json")


def test_left_out_files_are_named_once(caplog):
    Path("splits").mkdir()
    for split in ("train", "test"):
        write_jsonl(Path(f"splits/{split}.jsonl"), [{"prompt": "a", "response": "b"}])
    reader = SourceReader(DataConfig(train="splits"), ByteTokenizer(), seed=0)
    choose_seq_len(reader, None)
    open_corpus(reader)
    assert caplog.text.count("these are left out") == 1


def test_folders_and_globs(caplog):
    for name, content in {
        "b/2.txt": b"two\r\n",
        "a.py": b"one",
        "c.txt": b"",
        "d.png": b"\x89\0",
        ".git/x": b"no",
    }.items():
        Path("texts", name).parent.mkdir(parents=True, exist_ok=True)
        Path("texts", name).write_bytes(content)
    assert stored("texts") == ["one", "two\n"]
    assert (opened("texts").feed.windows.counts.dropped, "d.png" in caplog.text) == ({"empty": 1}, True)
    texts(Path("texts/b/1.jsonl"), "first")
    texts(Path("texts/b/0.jsonl"), "zeroth")
    assert stored("texts/b") == stored("texts/**/*.jsonl") == ["zeroth", "first"]


@pytest.mark.parametrize(
    ("name", "dtype", "given"),
    [("a.bin", "<u2", None), ("a.bin", "<u4", None), ("a.u32", "<u4", None), ("a.bin", "<u2", "uint16")],
)
def test_a_token_file_is_taken_as_it_is(name, dtype, given):
    np.arange(1, 101).astype(dtype).tofile(name)
    assert opened({"path": name, "dtype": given}).feed.windows.tokens.tolist() == list(range(1, 101))

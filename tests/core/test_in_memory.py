"""Configs from mappings, and data from Python objects, up to the rows that a model would get."""

import copy
import datetime
import re
import shutil
from collections import deque
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest

from in_memory import LAYOUTS, PAIRS, rows_of, rows_of_file, settings, write_jsonl
from unified_trainer import InputError, load_config, train
from unified_trainer.jobs.data.describe import describe_data
from unified_trainer.jobs.data.given import with_data
from unified_trainer.jobs.train.dry_run import dry_run

YAML = "output_dir: runs/a\nseed: 3\nmodel: {layers: 1, width: 16, heads: 2}\ndata: {train: [a.txt, b.txt]}\n"
VALUES = {
    "output_dir": Path("runs/a"),
    "seed": np.int64(3),
    "model": MappingProxyType({"layers": 1, "width": 16, "heads": 2}),
    "data": {"train": (Path("a.txt"), "b.txt")},
}


def test_a_mapping_gives_the_config_of_a_file_and_is_left_alone(tmp_path):
    (file := tmp_path / "run.yaml").write_text(YAML)
    values = {**VALUES, "optimizer": {"learning_rate": 0.5}}
    before = copy.deepcopy(values | {"model": None})
    overrides = ("optimizer.learning_rate=1e-4", "model.width=32", "data.seq_len=8")
    config = load_config(values, *overrides)
    assert config == load_config(file, *overrides) and config.model.width == 32
    assert values | {"model": None} == before


@pytest.mark.parametrize("override", ["trainig.epochs=2", "optimizer.lr=1", "model.heads=3", "seed=-1"])
def test_a_mapping_gets_the_messages_of_a_file(tmp_path, override):
    (file := tmp_path / "run.yaml").write_text(YAML)
    with pytest.raises(InputError) as of_file:
        load_config(file, override)
    with pytest.raises(InputError) as of_mapping:
        load_config(VALUES, override)
    assert str(of_mapping.value) == str(of_file.value).replace(str(file), "The config")


def test_what_is_no_config_is_refused():
    endless = {}
    endless["model"] = endless
    with pytest.raises(InputError, match="100 levels"):
        load_config(endless)
    with pytest.raises(InputError, match=r"holds the data itself.*train_data="):
        load_config({**VALUES, "data": {"train": PAIRS}})
    with pytest.raises(TypeError, match="a path or a mapping, not a list of 0"):
        load_config([])
    with pytest.raises(TypeError, match="An override is a text"):
        load_config(VALUES, {"seed": 1})


@pytest.mark.parametrize("command", [train, dry_run, describe_data])
def test_a_config_without_data_is_refused_once_none_comes(tmp_path, command):
    (file := tmp_path / "run.yaml").write_text(YAML)
    config = load_config(file, "data.train=null", f"output_dir={tmp_path / 'run'}")
    with pytest.raises(InputError, match=r"run.yaml: `data.train` is missing.*`train_data`"):
        command(config)
    assert not config.output_dir.exists()


@pytest.mark.parametrize("layout", ["texts", "text", "pairs", "ids"])
def test_records_give_the_rows_of_their_file(tmp_path, layout):
    rows = rows_of(tmp_path, LAYOUTS[layout], validation_fraction=0.2)
    assert rows == rows_of_file(tmp_path, LAYOUTS[layout], validation_fraction=0.2) and rows[1]
    assert rows[0] != rows_of(tmp_path, LAYOUTS[layout][::-1], validation_fraction=0.2)[0]


class Indexed:
    """As a data set of torch: it has a length and items, and no end of its own."""

    def __len__(self):
        return len(PAIRS)

    def __getitem__(self, index):
        return MappingProxyType(PAIRS[index % len(PAIRS)])


def test_the_container_and_unused_values_do_not_matter(tmp_path):
    expected = rows_of_file(tmp_path, PAIRS)
    with_more = [{**record, "image": object(), "day": datetime.date(2020, 1, 2)} for record in PAIRS]
    file = tmp_path / "records.jsonl"
    for data in (tuple(PAIRS), deque(PAIRS), np.array(PAIRS), Indexed(), with_more, file, str(file)):
        assert rows_of(tmp_path, data) == expected
    arrays = [{name: np.array(ids) for name, ids in record.items()} for record in LAYOUTS["ids"]]
    assert rows_of(tmp_path, arrays) == rows_of_file(tmp_path, LAYOUTS["ids"])


def test_a_list_that_has_changed_is_read_again(tmp_path):
    records = copy.deepcopy(PAIRS)
    before = rows_of(tmp_path, records)
    records[-1]["answer"] = "No idea."
    assert before != rows_of(tmp_path, records) == rows_of_file(tmp_path, records)


def test_validation_data_goes_with_a_file_too(tmp_path):
    file, held_out = write_jsonl(tmp_path / "a.jsonl", PAIRS), write_jsonl(tmp_path / "b.jsonl", PAIRS[:4])
    expected = rows_of(tmp_path, train=file, validation=held_out)
    assert rows_of(tmp_path, PAIRS, PAIRS[:4]) == rows_of(tmp_path, None, PAIRS[:4], train=file) == expected


CIRCLE = []
CIRCLE.append(CIRCLE)


@pytest.mark.parametrize("name", ["train_data", "validation_data"])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([*PAIRS[:2], {"query": "?"}], "NAME[2]: the record has no `text`, only `query`"),
        (["a", None], "NAME[1]: a record is None"),
        (["a", b"b"], "NAME[1]: this is no record (it holds a value of type bytes)"),
        (["a", "\ud800"], "NAME[1]: `text` holds half of a surrogate pair"),
        (["a", {"Text": object()}], "NAME[1]: `Text` cannot be read"),
        ([{"messages": CIRCLE}], "NAME[0]: `messages` cannot be read"),
        ([PAIRS[0], "a"], "NAME[1]: plain text and examples with replies are mixed"),
        ([{"input_ids": [1, 2]}, {"input_ids": [1, 256]}], "NAME[1]: "),
        ([], "`NAME` is empty"),
        ("no such file.txt", "`NAME` is one text, and no file of that name exists"),
        ({"text": ["a"]}, "`NAME` is a mapping with the keys `text`"),
        ({"a", "b"}, "`NAME` is a set"),
        ((text for text in "ab"), "`NAME` is a value of type generator"),
        (7, "`NAME` is a value of type int"),
    ],
)
def test_bad_data_is_named_by_argument_and_index(tmp_path, name, data, message):
    with pytest.raises(InputError, match=re.escape(message.replace("NAME", name))):
        train(load_config(settings(tmp_path)), **{"train_data": PAIRS, name: data}, progress=False)
    assert not (tmp_path / "run").exists() and not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=a.txt", "`train_data` is given, but `data.train` is set too, to a.txt"),
        ("data.validation=a.txt", "`validation_data` is given, but `data.validation` is set too"),
        ("data.validation_fraction=0.5", "`validation_data` is given, but `data.validation_fraction` is"),
        ("data.encoding=cp1252", "`data.encoding` is for files"),
    ],
)
def test_nothing_in_the_config_is_passed_over(tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        train(load_config(settings(tmp_path), override), train_data=PAIRS, validation_data=PAIRS)


def test_what_needs_validation_data_is_checked_once_the_data_is_known(tmp_path):
    config = load_config(settings(tmp_path), "evaluation.patience=2")
    with pytest.raises(InputError, match=r"`evaluation.patience` needs validation data"):
        train(config, train_data=PAIRS)


def test_a_damaged_copy_is_never_read_and_the_next_call_mends_it(tmp_path):
    config = with_data(load_config(settings(tmp_path)), PAIRS, None)
    [file] = (tmp_path / "cache" / "records").iterdir()
    write_jsonl(file, PAIRS[:-1])
    with pytest.raises(InputError, match=r"gone or damaged.*train_data=records"):
        describe_data(config, progress=False)
    assert describe_data(with_data(config, PAIRS, None), progress=False).facts["documents"] == len(PAIRS)
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    with pytest.raises(InputError, match=r"`data.cache_dir`: .* cannot be written"):
        with_data(config, PAIRS, None)

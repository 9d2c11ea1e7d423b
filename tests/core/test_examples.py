"""Which files and examples a run gets: splits in a folder, the length of a row, and a damaged cache."""

from pathlib import Path

import pytest

from documents import config_of, draws, opened, stored, texts, write_jsonl
from unified_trainer import InputError
from unified_trainer.config.changes import check_resume
from unified_trainer.jobs.data.describe import describe_data
from unified_trainer.jobs.resolve.config import resolve_config
from unified_trainer.jobs.resolve.data import resolve_data_defaults


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("train", "validation", "others"),
    [
        (["train.jsonl"], ["test.jsonl"], []),
        (["sft_train-00.jsonl", "sft_train-01.jsonl"], ["valid.jsonl"], ["test.jsonl", "meta.jsonl"]),
        (["train/a.jsonl"], ["dev/a.jsonl"], []),
        (["TrainSet.jsonl"], ["TestSet.jsonl"], []),
        (["all.jsonl", "unit_test_talks.jsonl"], None, ["test.jsonl"]),
        (["dev_chats_train.jsonl", "eval_prompts_train.jsonl"], ["eval_prompts_test.jsonl"], []),
        (["data.jsonl"], ["data_test.jsonl"], []),
        (["train.jsonl"], ["holdout.jsonl"], []),
        (["contest.jsonl", "train.jsonl", "values.jsonl"], None, []),
    ],
)
def test_a_folder_with_splits_gives_each_role_its_own(train, validation, others):
    for name in [*train, *(validation or ()), *others]:
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        texts(Path("data", name), name, name)
    assert stored("data")[::2] == train
    if validation:
        assert opened("data", validation="data").validation.sources[0].store.files == [
            f"data/{validation[0]}"
        ]


def test_text_files_have_splits_too_but_code_keeps_its_tests():
    for name in ("wiki/train.txt", "wiki/test.txt", "code/train.py", "code/test_model.py", "code/model.py"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(f"{name} " * 20)
    assert opened("wiki").feed.identity == opened("wiki/train.txt").feed.identity
    assert len(stored("code")) == 3


def with_lengths(lengths, model=(), **data):
    """Its examples take so many places of a row."""
    path = write_jsonl(Path("a.jsonl"), [{"prompt": "?", "completion": "a" * length} for length in lengths])
    model = {"layers": 1, "width": 16, "heads": 2, **dict(model)}
    return resolve_config(
        {"output_dir": "run", "model": model, "data": {"train": path, **data}}, "The config"
    )


@pytest.mark.parametrize(
    ("lengths", "model", "data", "expected"),
    [
        ([5, 20], {}, {}, 128),
        ([5, 320], {}, {}, 320),
        ([5, 321], {}, {}, 384),
        ([5, 321], {}, {"seq_len": 400}, 400),
        ([5, 20], {"context_length": 32}, {}, 32),
        ([5, 321], {"context_length": 330}, {}, 330),
        ([200] * 30 + [5000], {}, {}, 256),
        ([200] * 30 + [5000], {}, {"overlong": "truncate"}, 4096),
    ],
)
def test_a_new_runs_rows_follow_its_examples(lengths, model, data, expected):
    config = resolve_data_defaults(with_lengths(lengths, model, **data), None)
    assert (config.data.seq_len, config.model.context_length) == (
        expected,
        model.get("context_length", expected),
    )


def test_a_continued_run_keeps_its_rows_whatever_the_examples_need():
    earlier = with_lengths([5], seq_len=16, overlong="drop")
    config = resolve_data_defaults(with_lengths([5, 321]), earlier)
    assert (config.data.seq_len, config.model.context_length, config.data.overlong) == (16, 16, "drop")


def test_more_than_a_twentieth_is_dropped_only_if_asked():
    assert describe_data(with_lengths([5] * 19 + [99], seq_len=16)).facts["dropped"] == 1
    assert describe_data(with_lengths([5] * 18 + [99], seq_len=16, overlong="drop")).facts["dropped"] == 1
    for settings in ({"seq_len": 16}, {"model": {"context_length": 16}}):
        with pytest.raises(InputError, match=r"1 of the 19 examples .* row of 16 .*`data.overlong`"):
            describe_data(with_lengths([5] * 18 + [99], **settings))


def test_that_limit_holds_for_validation_data_and_for_all_of_a_stream():
    path = with_lengths([5] * 8 + [99] * 8).data.train
    short = write_jsonl(Path("short.jsonl"), [{"prompt": "?", "completion": "!"}])
    with pytest.raises(InputError, match=r"`data.validation`: 8 of the 16 examples"):
        opened(short, validation=path, seq_len=16)
    stream = {"path": path, "streaming": True, "buffer_size": 8}
    with pytest.raises(InputError, match="8 of the 16 examples"):
        draws(opened(stream, seq_len=16).feed, 9)
    assert len(draws(opened(stream, seq_len=16, overlong="drop").feed, 9)) == 9
    check_resume(config_of(stream), config_of(stream, overlong="drop"))  # So the run can go on with it.


@pytest.mark.parametrize("name", ["tokens.bin", "ends.bin", "trained.bin", "pieces.bin"])
def test_a_cache_with_zeroed_bytes_is_built_again(name):
    path = write_jsonl(Path("a.jsonl"), [{"prompt": "?", "completion": f"It is {at}"} for at in range(9)])
    before = describe_data(config_of(path), samples=9).samples
    [file] = Path("cache").glob(f"*/{name}")
    file.write_bytes(bytes(24) + file.read_bytes()[24:])
    assert describe_data(config_of(path), samples=9).samples == before

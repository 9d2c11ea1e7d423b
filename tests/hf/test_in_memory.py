"""Data sets and frames as a run's data, and what the commands do with a run that had data in memory."""

import shutil
from pathlib import Path

import datasets
import pandas as pd
import pytest

import unified_trainer
from in_memory import LAYOUTS, PAIRS, rows_of, rows_of_file, settings, write_jsonl
from support import FIXTURES, Runs
from toy_tokenizer import byte_pairs
from unified_trainer import InputError, load_config, train
from unified_trainer.report.page import write_report

SECRET = "the vault opens at nine"


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("layout", ["text", "pairs", "chats", "ids"])
def test_a_data_set_and_a_frame_give_the_rows_of_their_file(tmp_path, layout):
    byte_pairs().save_pretrained("toy")
    records, toy = LAYOUTS[layout], {"tokenizer": "toy", "seq_len": 128, "validation_fraction": 0.2}
    data = datasets.Dataset.from_list(records)
    expected = rows_of_file(tmp_path, records, **toy)
    frame = data.to_pandas().set_axis(range(len(data), 0, -1))  # Its lists are arrays.
    for given in (data, data.with_format("numpy"), data.with_format("pandas"), frame):
        assert rows_of(tmp_path, given, **toy) == expected


def test_a_data_set_counts_with_the_rows_that_it_shows(tmp_path):
    datasets.Dataset.from_list(PAIRS).save_to_disk("saved")
    data = datasets.load_from_disk("saved")  # All of these views have the same files behind them.
    shouted = [record | {"answer": record["answer"].upper()} for record in PAIRS]
    views = [
        (data.select([7, 3, 3]), [PAIRS[7], PAIRS[3], PAIRS[3]]),
        (data.filter(lambda row: "5" in row["answer"]), [row for row in PAIRS if "5" in row["answer"]]),
        (data.map(lambda row: {"answer": row["answer"].upper()}), shouted),
        (data.with_transform(lambda rows: rows | {"answer": list(map(str.upper, rows["answer"]))}), shouted),
        (data["answer"], [row["answer"] for row in PAIRS]),
        (data.add_column("system", ["Hidden"] * 30).with_format("numpy", ["question", "answer"]), PAIRS),
        *((view, list(view)) for view in (data.shuffle(seed=1), data.train_test_split(5, seed=1)["train"])),
    ]
    for view, records in views:
        assert rows_of(tmp_path, view) == rows_of_file(tmp_path, records)


def test_the_keys_that_arrow_and_pandas_fill_in_are_not_trained(tmp_path):
    def call(**arguments):
        calls = [{"type": "function", "function": {"name": "f", "arguments": arguments}}]
        return {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": calls}]}

    byte_pairs().save_pretrained("toy")
    chats, toy = [call(a="x"), call(b="y")], {"tokenizer": "toy", "seq_len": 256, "chat_template": "chatml"}
    assert rows_of(tmp_path, datasets.Dataset.from_list(chats), **toy) == rows_of_file(tmp_path, chats, **toy)
    uneven = [PAIRS[0], {"prompt": "a", "completion": "b", "day": "2020-01-02"}]
    frame = pd.DataFrame(uneven).astype({"day": "datetime64[s]", "prompt": "string"})
    assert rows_of(tmp_path, frame) == rows_of_file(tmp_path, uneven)


def test_what_is_not_one_table_is_refused(tmp_path):
    data = datasets.Dataset.from_list(PAIRS)
    refused = {
        r"has the splits `train`, `test`.*train_data=data\['train'\]": data.train_test_split(5),
        "is a stream": data.to_iterable_dataset(),
        "is a value of type Table": data.data.table,
        "several columns named `text`": pd.DataFrame([["a", "b"]], columns=["text", "text"]),
        r"train_data\[0\]: the record has no `text`, only `q`, `answer`": data.rename_column("question", "q"),
        "lists files": [str(write_jsonl(tmp_path / "a.jsonl", PAIRS))],
    }
    for message, given in refused.items():
        with pytest.raises(InputError, match=message):
            rows_of(tmp_path, given)


def test_a_run_keeps_no_record_and_only_training_needs_them(tmp_path):
    records = [*PAIRS, {"question": "When?", "answer": SECRET}]
    config = load_config(settings(Path()), "backend=mlx", "checkpoint.mirror=mirror")
    train(config, train_data=records, validation_data=records[-2:], stop_at=2, progress=False)
    with pytest.raises(InputError, match=r"`train_data` is not what run.checkpoint-2 was trained on"):
        train(config, train_data=records[1:], progress=False)
    run = Path("run").rename("moved")
    assert train(load_config(run), stop_at=3, progress=False).step == 3  # As `train RUN` does

    shutil.rmtree("cache")
    with pytest.raises(InputError, match=r"train\(load_config\(RUN\), train_data=records\)"):
        train(load_config(run), progress=False)
    lines = []
    assert unified_trainer.export("moved", "out", dtype="bf16", say=lines.append) == Path("out")
    assert "built-in text stands in" in lines[1] and Path("out/README.md").exists()
    assert unified_trainer.generate(run, "1 + 1 ≟", max_tokens=2, temperature=0)
    assert unified_trainer.evaluate(run, PAIRS[:2])["tokens"] == 16
    write_report([run], Path("report.html"))
    branch = load_config(run, "output_dir=branch", "checkpoint={branch_from: moved, mirror: null}")
    assert train(branch, train_data=PAIRS[:9], validation_data=PAIRS[9:], stop_at=4, progress=False).step == 4
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert Path("mirror/checkpoint-3").is_dir() and len(files) > 20
    assert [file for file in files if SECRET.encode() in file.read_bytes()] == []


def test_a_stored_run_goes_on_from_its_records_in_any_form(tmp_path):
    shutil.copytree(FIXTURES / "in-memory-v1", tmp_path, dirs_exist_ok=True)
    expected = pytest.approx(list(map(float, Path("losses.txt").read_text().split())), rel=1e-4)
    for name in ("from_a_data_set", "from_a_file"):
        shutil.copytree("run", name)
    train(load_config("run"), progress=False)
    shutil.rmtree("cache")
    train(load_config("from_a_data_set"), train_data=datasets.Dataset.from_list(PAIRS), progress=False)
    train(load_config("from_a_file", f"data.train={write_jsonl(Path('a.jsonl'), PAIRS)}"), progress=False)
    runs = Runs(tmp_path, None, None)
    assert [runs.column(name) for name in ("run", "from_a_data_set", "from_a_file")] == [expected] * 3


def test_a_callback_gets_the_samples_and_may_sample_a_checkpoint_itself(tmp_path):
    class Curious:
        def on_samples(self, samples):
            logged.extend(sample["completion"] for sample in samples[:1])

        def on_save(self, run, checkpoint_path):
            own.append(unified_trainer.generate(checkpoint_path, "1 + 1 ≟", max_tokens=3, temperature=0))

    logged, own = [], []
    sampling = "evaluation={samples: ['1 + 1 ≟'], eval_steps: 3, sample_tokens: 3}"
    for name, callbacks in {"alone": [], "watched": [Curious()]}.items():
        config = load_config(settings(tmp_path, name), "backend=mlx", "checkpoint.save_steps=3", sampling)
        train(config, train_data=PAIRS, callbacks=callbacks, progress=False)
    assert len(own) == 2 and logged[1:] == own
    Runs(tmp_path, None, None).assert_identical("alone", "watched", 6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"out": None}, "`out` is None"), ({"verify": "no"}, "`verify` is 'no'"), ({"dtype": float}, "`dtype`")],
)
def test_export_refuses_an_argument_of_the_wrong_type(arguments, message):
    with pytest.raises(InputError, match=message):
        unified_trainer.export(**{"model": FIXTURES / "v1" / "run", "out": "out", **arguments})

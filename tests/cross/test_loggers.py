"""The optional loggers, read back with the real packages."""

import csv
import json
import os
import re
import shutil
from html import unescape

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

from scoring import SAMPLES, samples_of, tasks_setting, write_task
from support import ROOT, cli, run_python
from unified_trainer.loggers.factory import open_loggers

SETTINGS = (
    "backend=torch",
    "data.validation_fraction=0.1",
    "evaluation.eval_steps=4",
    "checkpoint.save_steps=4",
)


def test_tensorboard_and_csv_hold_each_row_once_after_a_rollback(runs):
    runs.train("run", *SETTINGS, "loggers=[tensorboard,csv]", stop_at=7)
    shutil.rmtree(runs.folder / "run" / "checkpoint-7")
    runs.train("run", *SETTINGS, "loggers=[tensorboard,csv]")
    events = EventAccumulator(str(runs.folder / "run" / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, 13))
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(runs.column("run"))
    assert [event.value for event in events.Scalars("eval/loss")] == pytest.approx(
        runs.column("run", "eval_loss")
    )
    with (runs.folder / "run" / "metrics.csv").open() as file:
        assert [float(row["loss"]) for row in csv.DictReader(file) if row["loss"]] == runs.column("run")


def test_wandb_stays_offline_and_records_every_step(runs):
    from wandb.proto.wandb_internal_pb2 import Record

    environment = without_wandb_settings(runs.folder)
    scored = *SAMPLES, tasks_setting(write_task(runs.folder / "task.jsonl"), "choice")
    arguments = runs.arguments("run", *SETTINGS, *scored, "loggers=wandb", "wandb.project=loom")
    done = cli("train", *arguments, env=environment)
    assert done.returncode == 0, done.stderr
    [log] = (runs.folder / "run" / "wandb").glob("offline-run-*/*.wandb")
    records = [Record.FromString(data) for data in leveldb_records(log.read_bytes())]
    assert {record.run.project for record in records if record.HasField("run")} == {"loom"}
    items = [item for record in records for item in record.history.item]
    for name in ("train/loss", "eval/loss", "eval/words_choice", "eval/words_choice_stderr"):
        logged = [float(item.value_json) for item in items if name in (item.key, *item.nested_key)]
        assert logged == pytest.approx(runs.column("run", name.removeprefix("train/").replace("/", "_")))
    tables = [json.loads(file.read_text()) for file in log.parent.glob("files/media/table/samples*")]
    samples = [[row["step"], row["prompt"], row["completion"]] for row in samples_of(runs.folder / "run")]
    assert sorted(row for table in tables for row in table["data"]) == sorted(samples) != []
    assert re.search(
        r"step 12/12  eval loss \S+  words_choice \S+ \+/- \S+\nstep 12/12  sample the", done.stderr
    )


def test_a_models_output_stays_text_in_tensorboard_and_on_the_terminal(tmp_path, capsys):
    text = "\x1b[2J[b]\r# Big\n```\n\n![](x.png)\n<img src=x>\n\n[a]: b\n| a | b |\n|---|---|\n*c* &amp;"
    with open_loggers(tmp_path, 0, ["tensorboard"], progress=(9, "tokens")) as loggers:
        for logger in loggers:
            logger.log_samples([{"step": 3, "prompt": "```", "completion": text, "is_cut_off": False}])
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert events.SummaryMetadata("samples/0").plugin_data.plugin_name == "text"
    [event] = events.Tensors("samples/0")
    shown = markdown_to_safe_html(event.tensor_proto.string_val[0])
    assert set(re.findall(r"<(\w+)", shown)) == {"p", "pre", "code"}
    blocks = [unescape(block) for block in re.findall(r"<code>(.*?)\n</code>", shown, re.DOTALL)]
    assert blocks == ["```", text.replace("\x1b", "\\x1b").replace("\r", "\\r")]
    assert capsys.readouterr().err == f"step 3/9  sample ``` -> {text.encode('unicode_escape').decode()}\n"


def test_fit_logs_to_wandb_offline(tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    program = "from kits import *\n"
    program += "Kit('mlx').linear().fit(batches(1), epochs=2, output_dir='run', loggers='wandb')"
    environment = without_wandb_settings(tmp_path) | {"PYTHONPATH": str(ROOT / "tests")}
    done = run_python("-c", program, cwd=tmp_path, env=environment)
    assert done.returncode == 0, done.stderr
    [log] = (tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb")
    items = [
        item for data in leveldb_records(log.read_bytes()) for item in Record.FromString(data).history.item
    ]
    logged = [float(item.value_json) for item in items if "train/loss" in (item.key, *item.nested_key)]
    assert logged == pytest.approx([1, 0.9])


def test_an_experiment_logs_to_all_three_and_wandb_stays_offline(tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    from studies import QUICK, Experiments

    lab, names = Experiments(tmp_path), {"project": "loom", "entity": "mill", "job_type": "try", "notes": "n"}
    trainer = {"log_gradients": True} | {f"wandb_{name}": value for name, value in names.items()}
    config = lab.config(
        [QUICK], data={"fold_index": 0}, trainer=trainer, loggers=["wandb", "tensorboard", "csv"]
    )
    (tmp_path / "config.json").write_text(json.dumps(config))
    done = cli("experiment", tmp_path / "config.json", env=without_wandb_settings(tmp_path))
    assert done.returncode == 0, done.stderr
    trial, epochs = lab.trial("mlp"), lab.epochs("mlp")
    [log] = trial.glob("wandb/offline-run-*/*.wandb")
    records = [Record.FromString(data) for data in leveldb_records(log.read_bytes())]
    run = next(record.run for record in records if record.HasField("run"))
    assert {name: getattr(run, name) for name in names} == names
    assert {"data", "model", "trainer"} <= {item.key for item in run.config.update}
    items = [item for record in records for item in record.history.item]
    events = EventAccumulator(str(trial / "tensorboard")).Reload()
    table = list(csv.DictReader((trial / "metrics.csv").read_text().splitlines()))
    for name in ("loss/val_all", "learning_rate", "grad_norm/total"):
        expected = pytest.approx([row[name] for row in epochs])
        assert [float(item.value_json) for item in items if name in (item.key, *item.nested_key)] == expected
        assert [event.value for event in events.Scalars(name)] == expected
        assert [float(row[name]) for row in table] == expected


def without_wandb_settings(folder):
    home = {f"WANDB_{name}_DIR": str(folder / "home") for name in ("CONFIG", "CACHE", "DATA")}
    return {name: value for name, value in os.environ.items() if not name.startswith("WANDB")} | home


def leveldb_records(content, block=32768):
    """A .wandb file is a 7-byte header, then LevelDB's log format: a checksum, a length, a type, the data."""
    at, record = 7, b""
    while at + 7 <= len(content):
        length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record += content[at + 7 : at + 7 + length]
        at += 7 + length
        at += -at % block if -at % block < 7 else 0
        if kind in (1, 4):  # A whole record, or its last part
            yield record
            record = b""

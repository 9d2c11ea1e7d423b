"""What `fit` monitors, logs and keeps of earlier runs, and `evaluate`."""

import copy
import csv
import json
import math
import shutil
import signal

import pytest
from pytest import approx

from interfaces import Stream, loss
from kits import batches
from support import FIXTURES, snapshot
from unified_trainer import DataflowError, InputError, Interrupted, load_weights
from unified_trainer.loggers.files import read_rows
from unified_trainer.loop.best import direction_of


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def accuracy(val_metrics):
    return val_metrics["accuracy"] + 0.0


@pytest.mark.parametrize(
    ("options", "name", "best"),
    [
        ({"metric": lambda val_metrics: val_metrics["accuracy"]}, "val_accuracy", 0.8),
        ({"metric": lambda val_metrics: val_metrics["accuracy"], "monitor": "mine"}, "mine", 0.8),
        ({"metric": lambda val_metrics: 1 - val_metrics["accuracy"]}, "epoch_loss", 0.2),
        ({"metric": lambda val_metrics: val_metrics["accuracy"] * 1, "monitor": "top1_acc"}, "top1_acc", 0.8),
        ({"metric": accuracy}, "epoch_loss", 0.8),
        ({"metric": accuracy, "monitor_mode": "min"}, "epoch_loss", 0.6),
        ({"monitor": "val_accuracy"}, "val_accuracy", 0.8),
    ],
)
def test_an_accuracy_rises_however_it_is_monitored(kit, options, name, best):
    options = {"validation_data": batches(1), "checkpoint_path": "best", "save_best": True, **options}
    first = kit.linear(loss).fit_report(lambda epoch: batches(1 if epoch else 6), epochs=2, **options)
    assert [row["val_metrics"]["accuracy"] for row in first["epochs"]] == approx([0.6, 0.7])
    report = kit.linear(loss).fit_report(batches(1), epochs=3, resume_from="latest", **options)
    assert (report["monitor_name"], report["best_metric"]) == (name, approx(best))


def test_a_monitor_whose_name_has_no_direction_is_pointed_out(kit, caplog):
    kit.linear(loss).fit(batches(1), validation_data=batches(1), monitor="val_mse")
    assert not caplog.text
    kit.linear(loss).fit(batches(1), validation_data=batches(1), monitor="val_x")
    assert "highest value counts as the best. Set `monitor_mode`" in caplog.text


def test_a_metric_that_the_loss_lacks_is_refused_after_one_step(kit):
    trainer = kit.linear(loss)
    with pytest.raises(InputError, match=r"'val_acc'.*`x`, `accuracy`, `mse`"):
        trainer.fit(batches(1, 1, 1), validation_data=batches(1), monitor="val_acc")
    assert trainer.model.weight.item() == approx(0.9)


def test_patience_watches_the_validation_loss(kit):
    report = kit.linear().fit_report(batches(1), epochs=9, validation_data=batches(-1), patience=2)
    assert (report["monitor_name"], report["epochs_ran"], report["best_metric"]) == (
        "val_loss",
        3,
        approx(-0.9),
    )


def test_a_frozen_checkpoint_keeps_its_monitor_though_there_is_validation_now(kit, tmp_path):
    shutil.copytree(FIXTURES / f"fit-v1-{kit.name}", tmp_path / "old")
    model = kit.one_weight()
    trainer = kit.Trainer(model, kit.optimizer(model, momentum=0.9), kit.linear().loss_fn)
    report = trainer.fit_report(batches(1), epochs=3, validation_data=batches(-1), resume_from="old/epoch-0")
    assert (report["monitor_name"], report["best_metric"]) == ("epoch_loss", approx(0.71))


def test_a_later_call_goes_on_in_an_endless_loader(kit):
    trainer, stream = kit.linear(rate=0.0), Stream()
    assert trainer.fit(stream, limit=2) + trainer.fit(stream, max_steps=3) == [1, 2, 3, 4, 5]
    assert trainer.fit(Stream(), limit=2, epochs=2, validation_data=stream, validation_limit=2) == [
        1,
        2,
        3,
        4,
    ]
    assert trainer.evaluate() == {"eval_loss": 1.5}


@pytest.mark.parametrize("save_best", [False, True])
def test_a_fresh_fit_sets_the_earlier_checkpoint_and_its_bundle_aside(kit, tmp_path, save_best):
    for x in (1, 2, 3):
        trainer = kit.linear().artifact_policy(run_bundle={"path": "run.json"})
        trainer.fit(batches(x), epochs=2, checkpoint_path="last", save_best=save_best)
    kept = {"last.earlier": 0.8, "last.earlier.2": 0.6, "last": 0.4}
    assert {name: load_weights(name)["weight"].item() for name in kept} == approx(kept)
    assert names(tmp_path) == sorted([*kept, "run.earlier.json", "run.earlier.2.json", "run.json"])
    assert kit.linear().fit(batches(1), epochs=3, resume_from="run.earlier.json") == [approx(0.8)]


def test_going_on_from_an_older_checkpoint_keeps_the_later_ones(kit, tmp_path):
    kit.linear().fit(batches(1), epochs=3, output_dir="run")
    kit.linear().fit(batches(2), epochs=2, output_dir="run", resume_from="run/checkpoint-1")
    assert load_weights("run")["weight"].item() == approx(0.7)
    assert load_weights("run/checkpoint-3.superseded")["weight"].item() == approx(0.7)
    assert load_weights("run/checkpoint-2.superseded")["weight"].item() == approx(0.8)
    assert kit.linear().fit(batches(1), epochs=3, resume_from="run") == [approx(0.7)]


def test_an_output_dir_gets_rows_and_checkpoints_that_retention_prunes(kit, tmp_path):
    trainer = kit.linear(loss).artifact_policy(retention={"keep_last_n": 1})
    options = {"output_dir": "run", "loggers": "csv", "log_interval": 2, "validation_data": batches(-1)}
    trainer.fit(batches(1, 1, 1), epochs=3, **options)
    assert [name for name in names(tmp_path / "run") if "checkpoint" in name] == [
        "checkpoint-3",
        "checkpoint-9",
    ]
    rows = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == [2, 3, 3, 4, 6, 6, 8, 9, 9]
    expected = {"loss": 0.9, "learning_rate": 0.1, "grad_norm": 1, "accuracy": 0.1, "backend": kit.name}
    assert {name: rows[0][name] for name in expected} == approx(expected)
    assert rows[2] == approx(
        {"step": 3, "eval_loss": -0.7, "eval_x": -1, "eval_accuracy": 0.3, "eval_mse": 0.7}
    )
    with (tmp_path / "run/metrics.csv").open() as table:
        assert [float(row["eval_accuracy"] or 0) for row in csv.DictReader(table)] == [
            row.get("eval_accuracy", 0) for row in rows
        ]


def test_a_folder_of_something_else_is_refused_and_stays_as_it_is(kit, tmp_path):
    shutil.copytree(FIXTURES / "v1" / "run", "config")
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/metrics.jsonl").write_text('{"step": 1}\n')
    before = snapshot(tmp_path)
    for folder, message in {
        "config": "did not write",
        "config/checkpoint-8": "is a checkpoint",
        "theirs": "would replace",
    }.items():
        with pytest.raises(InputError, match=message):
            kit.linear().fit(batches(1), output_dir=folder)
    assert snapshot(tmp_path) == before


def test_evaluate_weighs_batches_and_changes_nothing(kit):
    trainer = kit.linear(loss)
    result = trainer.evaluate([{"in": x} for x in batches([1, 1, 1], 5)], collate={"x": "in"})
    assert result == {"eval_loss": 2, "eval_x": 2, "eval_accuracy": 0, "eval_mse": 1}
    assert type(copy.deepcopy(result)) is dict and "<th>eval_mse</th>" in result._repr_html_()
    assert (trainer.model.weight.item(), trainer.model.training) == (1, True)
    with pytest.raises(InputError, match="has no batches"):
        trainer.evaluate()
    with pytest.raises(InputError, match="`validation_limit`"):
        trainer.evaluate(batches(1), limit=1)
    with pytest.raises(DataflowError, match="no batch to evaluate"):
        trainer.evaluate([])


def test_a_loss_falls_whatever_else_its_name_has():
    names = ("val_loss_dice", "loss_iou", "val_loss2", "false_positive_rate", "dice", "neg_log_loss")
    assert list(map(direction_of, names)) == [False] * 4 + [True] * 2


def test_a_run_without_a_finite_monitor_says_so_and_saves_its_last_state(kit, caplog):
    options = {"validation_data": batches(math.nan), "checkpoint_path": "best", "save_best": True}
    kit.linear().fit(batches(1), epochs=2, **options)
    assert caplog.text.count("cannot be the best") == 1
    assert load_weights("best")["weight"].item() == approx(0.8)


def test_a_part_of_an_epoch_neither_sets_the_best_training_loss_nor_uses_up_patience(kit):
    options = {"checkpoint_path": "last", "patience": 1}
    for steps in (1, 2, 4, 5):
        trainer = kit.linear(rate=0.01).artifact_policy(resume="latest")
        report = trainer.fit_report(batches(-1, 3, 3), max_steps=steps, **options)
        assert report["steps"] == steps
    assert report["best_metric"] == approx((-1 + 3 * 1.01 + 3 * 0.98) / 3)
    for steps in (1, 2, 3):
        trainer = kit.linear().artifact_policy(resume="latest")
        options |= {"checkpoint_path": "validated", "validation_data": batches(-1)}
        assert trainer.fit_report(batches(1, 1, 1, 1), max_steps=steps, **options)["steps"] == steps


def test_a_resume_asks_for_the_function_that_gave_the_best(kit):
    options = {"validation_data": batches(1), "checkpoint_path": "last"}
    kit.linear(loss).fit(batches(1), metric=lambda val_loss: 100 * val_loss, monitor_mode="min", **options)
    with pytest.raises(InputError, match="Give it as `metric` again"):
        kit.linear(loss).fit(batches(1), epochs=2, resume_from="last", patience=1, **options)
    report = kit.linear(loss).fit_report(batches(200), epochs=2, resume_from="last", **options)
    assert report["best_metric"] == approx(180)


def test_logs_go_on_only_with_their_own_run(kit, tmp_path):
    kit.linear().fit(batches(2), checkpoint_path="other")
    for epochs, source in ((1, None), (2, "own"), (3, "other")):
        kit.linear().fit(
            batches(1), epochs=epochs, output_dir="logs", checkpoint_path="own", resume_from=source
        )
    steps = [[row["step"] for row in read_rows(tmp_path / name)] for name in ("logs/earlier-1", "logs")]
    assert steps == [[1, 2], [2, 3]]


def test_a_log_may_begin_with_an_evaluation(kit):
    options = {"validation_data": batches(1), "output_dir": "run"}
    trainer = kit.linear().on("after_batch", lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(Interrupted):
        trainer.fit(batches(1), **options)
    for epochs in (1, 2):
        kit.linear().fit(batches(1), epochs=epochs, resume_from="latest", **options)
    assert load_weights("run")["weight"].item() == approx(0.8)


def test_a_metric_that_the_log_cannot_hold_is_refused_after_one_step(kit):
    trainer = kit.linear(lambda model, x: (loss(model, x)[0], {"loss": 1.0}))
    with pytest.raises(DataflowError, match="A metric is named `loss`"):
        trainer.fit(batches(1, 1, 1), output_dir="run")
    assert trainer.model.weight.item() == approx(0.9)

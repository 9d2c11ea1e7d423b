"""A config's run of a user's own model."""

import os

import pytest

from own_code import OwnRuns
from support import ROOT, cli, snapshot
from unified_trainer import InputError, load_weights
from unified_trainer.jobs.evaluate.evaluate import evaluate

ROWS = ("training.batch_size=6", "data.validation_fraction=0.2")


@pytest.fixture
def runs(tmp_path, backend):
    return OwnRuns(tmp_path, None, backend)


def test_a_new_process_resumes_bit_for_bit_with_dropout_and_shuffled_batches(runs, monkeypatch):
    own = ("model.custom.data=own_code:ready_batches", "model.args.dropout=0.5", "evaluation.eval_steps=3")
    runs.train("whole", *own)
    runs.train("parts", *own, stop_at=4)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    done = cli("train", *runs.arguments("parts", *own))
    assert done.returncode == 0, done.stderr
    # The data's state holds torch's generator only in a process that has imported torch.
    runs.assert_identical("whole", "parts", 8, keys=("updates", "loop"))


def test_rows_train_with_metrics_and_only_trusted_code_scores_them(runs, tmp_path):
    runs.train("whole", *ROWS, "evaluation.metric_for_best_model=distance")
    runs.train("parts", *ROWS, "evaluation.metric_for_best_model=distance", stop_at=4)
    result = runs.train("parts", *ROWS, "evaluation.metric_for_best_model=distance")
    runs.assert_identical("whole", "parts", 8)
    assert [result.best_metric] == runs.column("whole", "eval_distance")
    assert len(runs.column("whole", "distance")) == 8
    assert load_weights(tmp_path / "whole")["0.weight"].shape == (8, 3)
    assert evaluate(tmp_path / "whole", trust_code=True)["distance"] == pytest.approx(result.best_metric)
    with pytest.raises(InputError, match=r"own_code:for_jax.*`--trust-code`"):
        evaluate(tmp_path / "whole", None)
    before = snapshot(tmp_path / "parts")
    with pytest.raises(InputError, match=r"`data.args`"):
        runs.train("parts", *ROWS, "data.args.count=30")
    assert snapshot(tmp_path / "parts") == before


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.dataflow={collate: {x: image}}", r"train batch 0 of epoch 0.*'image'.*`features`, `target`"),
        ("model.custom.{code}.loss=own_code:unreduced", r"train batch 0 of epoch 0.*scalar.*shape \(6, 1\)"),
        ("model.custom.{code}.loss=own_code:lost", "no such function.*`loss`, `unreduced`"),
        ("model.args.depth=2", "`model.args` does not fit.*`width`"),
        ("evaluation.metric_for_best_model=f1", "`eval_f1`.*`eval_loss`, `eval_distance`"),
    ],
)
def test_an_error_says_where_and_what_was_available(runs, backend, override, message):
    override = override.replace("{code}", backend.replace("lightning", "torch"))
    with pytest.raises(InputError, match=message):
        runs.train("run", *ROWS, override, "training.max_steps=1")


def test_a_spent_generator_is_named(runs):
    with pytest.raises(InputError, match=r"train batch 0 of epoch 1.*own_code:spent.*is spent"):
        runs.train("run", "model.custom.data=own_code:spent")


def test_a_continued_run_keeps_the_direction_of_its_monitor(runs):
    def best(name, *overrides, stop_at=None):
        settings = ("evaluation={metric_for_best_model: distance, eval_steps: 2}", *overrides)
        return runs.train(name, *ROWS, *settings, stop_at=stop_at).best_metric

    assert best("new", stop_at=4) == min(runs.column("new", "eval_distance"))
    best("earlier", "evaluation.greater_is_better=true", stop_at=4)  # As the name was once taken
    assert best("earlier") == max(runs.column("earlier", "eval_distance"))

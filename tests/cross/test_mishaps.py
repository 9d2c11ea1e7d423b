"""What users do to a run by accident. None of it depends on the backend."""

import os

import pytest

from support import Runs, flip_a_byte, snapshot, write_text
from unified_trainer import InputError, RunError
from unified_trainer.data.order import Position
from unified_trainer.jobs.data.opening import open_data
from unified_trainer.jobs.quick_start import prepare_demo
from unified_trainer.loggers.files import read_rows
from unified_trainer.loggers.progress import ProgressLogger
from unified_trainer.loggers.recorder import RunRecorder

FIRST_IS_BEST = ("data.validation_fraction=0.1", "evaluation={eval_steps: 4, greater_is_better: true}")


@pytest.fixture
def runs(tmp_path, text):
    return Runs(tmp_path, text, "torch")


def test_a_run_that_is_over_keeps_its_best_and_says_what_it_leaves_undone(runs, caplog):
    settings = (*FIRST_IS_BEST, "checkpoint.save_total_limit=1")
    runs.train("run", *settings)
    result = runs.train("run", *settings, "evaluation.metric_for_best_model=perplexity", "loggers=csv")
    assert (runs.saved("run"), result.best_step) == ([4, 12], 4)
    assert "this has no effect: `evaluation.metric_for_best_model`" in caplog.text
    assert "`loggers`" in caplog.text


def test_a_damaged_best_is_set_aside_and_never_handed_back(runs):
    settings = (*FIRST_IS_BEST, "evaluation.load_best_model_at_end=true")
    runs.train("run", *settings, stop_at=6)
    flip_a_byte(runs.folder / "run" / "checkpoint-4" / "model.safetensors")
    assert runs.train("run", *settings).checkpoint.name == "checkpoint-8"
    assert (runs.folder / "run" / "checkpoint-4.damaged").is_dir()


def test_retention_does_not_prune_an_older_damaged_checkpoint(runs):
    settings = ("checkpoint={save_steps: 2, save_total_limit: 2}",)
    runs.train("run", *settings, stop_at=4)
    flip_a_byte(runs.folder / "run" / "checkpoint-2" / "model.safetensors")
    runs.train("run", *settings)
    assert runs.saved("run") == [10, 12]
    assert (runs.folder / "run" / "checkpoint-2.damaged").is_dir()


@pytest.mark.parametrize("inside", ["run/checkpoint-2", "run/checkpoint-2/more"])
def test_no_run_starts_inside_a_checkpoint(runs, inside):
    runs.train("run", stop_at=2)
    before = snapshot(runs.folder / "run")
    with pytest.raises(InputError, match=r"`checkpoint\.branch_from`"):
        runs.train(inside)
    assert snapshot(runs.folder / "run") == before


def test_a_branch_goes_on_however_its_parent_is_spelt(runs, monkeypatch):
    monkeypatch.chdir(runs.folder)
    runs.train("parent", "checkpoint.save_steps=2", stop_at=4)
    runs.train("child", "checkpoint.branch_from=parent/checkpoint-2", stop_at=3)
    assert (
        runs.train("child", f"checkpoint.branch_from={runs.folder}/parent/checkpoint-2", stop_at=4).step == 4
    )
    with pytest.raises(InputError, match=r"`checkpoint\.branch_from` was"):
        runs.train("child", "checkpoint.branch_from=parent/checkpoint-4")


@pytest.mark.parametrize("content", [b"x" * 1000, b"short"], ids=["overwritten", "shortened"])
def test_text_that_changes_under_a_run_ends_it_by_name(runs, content):
    path = write_text(runs.folder / "live.txt", 1000)
    feed = open_data(runs.config("run", f"data.train={path}")).feed
    expected = feed.next_batch_sha256(Position())
    with path.open("ab") as file:
        file.write(b"The rows that the run has are still the same.")
    assert feed.next_batch_sha256(Position()) == expected
    path.write_bytes(content)
    os.utime(path, (1, 1))
    with pytest.raises(RunError, match=r"`data\.train`: .*live\.txt was changed"):
        next(feed.step_batches(Position()))


def test_a_run_with_no_finite_step_fails(runs):
    with pytest.raises(RunError, match=r"learned nothing.*`training\.loss_scale`"):
        runs.train("run", "training={precision: fp16, loss_scale: 1e12, max_steps: 2}")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.width=1000000", "`model.width` make a model of"),
        ("model.layers=1e12", "`model.layers` and"),
        ("training.batch_size=1e12", "`training.batch_size` and `data.seq_len` make a batch"),
        ("optimizer={schedule: wsd, decay_steps: 500}", "`optimizer.decay_steps` is 500"),
    ],
)
def test_sizes_that_cannot_work_are_refused(runs, override, message):
    with pytest.raises(InputError, match=message):
        runs.train("run", override)


def test_a_run_without_a_near_end_shows_its_progress(capsys):
    bar = ProgressLogger(0, 10**15)
    bar.advance(1, 2048)
    bar.log({"step": 1, "loss": 1.0, "tokens_per_second": 10.0})
    assert "years left" in capsys.readouterr().err


def test_a_slow_step_keeps_the_digits_of_its_rate(runs, monkeypatch):
    monkeypatch.setattr(RunRecorder, "lap", lambda self: 3000.0)
    runs.train("run", "backend=torch", stop_at=1)
    [row] = read_rows(runs.folder / "run")
    assert row["tokens_per_second"] == pytest.approx(8 * 16 / 3000, rel=1e-5)


def test_the_demo_takes_other_text_however_it_is_named(runs):
    config = prepare_demo([f"data={{train: {runs.text}}}", f"output_dir={runs.folder}"])
    assert config.data.train == runs.text


@pytest.mark.parametrize(("length", "stop_at"), [(16, None), (60, 16), (60, None)])
def test_a_dead_run_never_finishes_or_pauses_however_often_it_is_started(runs, length, stop_at):
    settings = "optimizer.weight_decay=3e3", "checkpoint={save_steps: 1, save_total_limit: 1}"
    mirror = f"checkpoint.mirror={runs.folder / 'mirror'}"
    for _ in range(2):
        with pytest.raises(RunError, match="has died"):
            runs.train("run", *settings, mirror, f"training.max_steps={length}", stop_at=stop_at)
        failed = runs.failures("run")
        assert runs.saved("run") == runs.saved("mirror") == [failed.index(True) - 1]

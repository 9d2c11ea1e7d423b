"""A config, the JAX `Trainer` and `fit` behave alike."""

import contextlib
import math

import pytest
from pytest import approx

from interfaces import TRAINERS, Config, Stream
from kits import batches
from unified_trainer import Data, InputError, Interrupted, RunError, load_weights
from unified_trainer.loggers import progress
from unified_trainer.utils import console


@pytest.fixture(params=["config", "trainer"])
def run(request, backend, tmp_path):
    if request.param == "trainer" and backend not in TRAINERS:
        pytest.skip("Lightning's own `Trainer` is not ours")
    return (Config if request.param == "config" else TRAINERS[backend])(backend, tmp_path / "run")


def weight(folder):
    return load_weights(folder)["weight"].item()


@pytest.mark.parametrize(("monitor", "best"), [("loss", 0.8), ("accuracy", 0.2), ("mse", 0.8)])
def test_the_best_follows_validation_in_the_direction_of_its_name(run, monitor, best):
    """The training loss is lowest at the last step, where the model is at its worst."""
    run.train(Stream([1, 1, -3]), 3, limit=1, monitor=monitor)
    assert run.column("loss") == approx([1, 0.9, -2.4])
    assert run.column("eval_loss") == run.column("eval_mse") == approx([0.9, 0.8, 1.1])
    assert run.column("eval_accuracy") == approx([0.1, 0.2, -0.1])
    assert run.best == approx(best)


@pytest.mark.parametrize(
    "loader", [Stream(), Data.from_(Stream()).map(abs), Data.from_(batches(*range(1, 9))).repeat()]
)
def test_an_endless_loader_goes_on_where_it_stopped(run, loader):
    run.train(loader, 4, limit=2)
    run.train(loader, 7, limit=2, resume=True)
    run.train(loader, 8, limit=2, resume=True)
    assert run.column("x") == [1, 2, 3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize(
    ("loader", "seen"),
    [
        (Stream([1, 2, 3]), [1, 2, 3, 1, 2, 3]),
        (Stream([1, 2, 3, 4]), [1, 2, 3, 4, 1, 2]),
        (batches(1, 2, 3), [1, 2, 1, 2, 1, 2]),
    ],
)
def test_a_stream_starts_again_at_its_end_and_a_list_at_each_epoch(run, loader, seen):
    run.train(loader, 5, limit=2)
    run.train(loader, 6, limit=2, resume=True)
    assert run.column("x") == seen


def test_a_signal_saves_and_the_run_goes_on_inside_its_epoch(run):
    with pytest.raises(Interrupted) as stop:
        run.train(Stream(signal_at=8), 12, limit=5)
    assert stop.value.code == 143 and 5 < stop.value.step < 10
    run.train(Stream(), 12, limit=5, resume=True)
    assert run.column("x") == list(range(1, 13))
    assert weight(run.folder) == approx(1 - 0.1 * 78)


def test_a_batch_that_is_not_finite_is_skipped(run):
    run.train(batches(1, math.nan, 2, 3, math.inf), 5)
    assert run.column("loss") == approx([1, None, 1.8, 2.1, None])
    assert weight(run.folder) == approx(0.4)


def test_a_run_that_has_died_says_so(run):
    with pytest.raises(RunError, match="has died"):
        run.train(batches(1, *[math.nan] * 30), 31)


def test_no_earlier_run_is_overwritten(run):
    """A config continues its folder, the JAX `Trainer` refuses it, and `fit` sets the earlier run aside."""
    run.train(batches(1, 2), 2)
    with contextlib.suppress(FileExistsError, InputError):
        run.train(batches(5, 5), 2)
    earlier = next(run.folder.glob("earlier-1"), run.folder)
    assert run.column("x", earlier) == [1, 2]
    assert weight(earlier / "checkpoint-2") == approx(0.7)


def test_a_terminal_shows_progress_and_a_notebook_can_show_the_result(run, monkeypatch):
    terminal = type(progress.console)(
        force_terminal=True, force_interactive=True, width=120, color_system=None, _environ={}
    )
    for module in (progress, console):
        monkeypatch.setattr(module, "console", terminal)
    with run.folder.with_name("screen").open("w+") as screen:
        terminal.file = screen
        result = run.train(batches(1, 1), 2, progress=None)
        screen.seek(0)
        shown = screen.read()
    assert all(text in shown for text in ("━", "2/2", "loss 0.9000", "accuracy 0.2000")), shown
    assert "<td>0.8</td>" in result._repr_html_()

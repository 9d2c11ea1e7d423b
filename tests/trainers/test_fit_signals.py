"""A signal saves a `fit` within its epoch, on MLX and on torch."""

import signal
import sys

import pytest

from hangups import losing_its_output
from kits import batches, shuffled_batches
from support import DEADLINE, run_python, snapshot
from unified_trainer import Interrupted, load_weights

PRINTING = """
import itertools, pathlib, sys
from kits import Kit, batches

trainer = Kit(sys.argv[1]).linear()
trainer.after_batch(lambda: (print("a batch", flush=True), pathlib.Path("started").touch()))
trainer.fit(itertools.cycle(batches(1)), checkpoint_path="saved")
"""

WITH_WORKERS = """
import os, signal, sys, time, torch
from kits import Kit

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 2:
            while not os.path.exists("stepped"):
                time.sleep(0.01)
            os.killpg(os.getpgid(0), signal.SIGTERM)
            time.sleep(60)
        return torch.ones(1)

torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.1
trainer, loader = Kit("torch").linear(), torch.utils.data.DataLoader(Rows(), num_workers=1)
trainer.after_batch(lambda batch_index: batch_index == 1 and open("stepped", "w").close())
if sys.argv[1] == "train":
    trainer.fit(loader, checkpoint_path="saved")
trainer.fit([torch.ones(1)] * 2, validation_data=loader, checkpoint_path="saved")
"""


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def terminate(trainer, event, **at):
    is_due = lambda context: all(context[key] == value for key, value in at.items())  # noqa: E731
    return trainer.on(event, lambda: signal.raise_signal(signal.SIGTERM), when=is_due)


def folders(path):
    return sorted(one.name for one in path.iterdir() if one.is_dir())


@pytest.mark.parametrize(
    ("event", "at", "step"),
    [
        ("after_batch", {"epoch": 0, "batch_index": 0}, 1),
        ("after_batch", {"epoch": 1, "batch_index": 1}, 5),
        ("after_batch", {"epoch": 1, "batch_index": 2}, 6),
        ("before_validation", {"epoch": 1}, 6),
    ],
)
def test_an_interrupted_fit_goes_on_bit_for_bit(kit, tmp_path, event, at, step):
    def trainer(seed):
        made = kit.noisy(seed)

        @made.before_epoch
        def shrink(model):
            layer = (model.layers if kit.is_mlx else model)[0]
            if kit.is_mlx:
                layer.bias = layer.bias * 0.5
            else:
                layer.bias.data *= 0.5

        return made

    options = {"epochs": 3, "validation_data": shuffled_batches()}
    whole = trainer(0)
    expected = whole.fit_report(shuffled_batches(), **options)
    options["checkpoint_path"] = "e{epoch}-{monitor:.0f}"
    with pytest.raises(Interrupted) as stop:
        terminate(trainer(0), event, **at).fit(shuffled_batches(), **options)
    assert (stop.value.code, stop.value.step) == (143, step)
    resumed = trainer(99)
    report = resumed.fit_report(shuffled_batches(), resume_from="latest", **options)
    assert report["epochs"] == expected["epochs"][report["start_epoch"] :]
    assert kit.tensors(resumed.model) == kit.tensors(whole.model)
    assert [name[:2] for name in folders(tmp_path)] == ["e0", "e1", "e2"]


@pytest.mark.parametrize("event", ["after_batch", "after_epoch"])
def test_a_signal_never_replaces_the_best(kit, tmp_path, event):
    options = {"epochs": 4, "metric": lambda epoch: [1, 2, 3, 0][epoch]}
    options |= {"checkpoint_path": "best", "save_best": True}
    trainer, seen = terminate(kit.linear(), event, epoch=1), []
    trainer.checkpoint(lambda: seen.append(snapshot(tmp_path / "best")))
    with pytest.raises(Interrupted):
        trainer.fit(batches(1, 1), **options)
    assert folders(tmp_path) == ["best", "best-interrupted"] and seen[0] == seen[1]
    kit.linear().fit(batches(1, 1), resume_from="latest", **options)
    assert folders(tmp_path) == ["best"]
    assert load_weights("best")["weight"].item() == pytest.approx(1 - 8 * 0.1, abs=1e-6)


def test_without_a_place_to_save_ctrl_c_is_as_ever(kit):
    trainer = kit.linear().on("after_batch", lambda: signal.raise_signal(signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            trainer.fit(batches(1))
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize(("how", "code"), [("terminal", 129), ("pipe", 141)])
def test_a_fit_that_prints_saves_when_its_output_closes(kit, with_helpers, monkeypatch, tmp_path, how, code):
    monkeypatch.setenv("PYTHONPATH", with_helpers["PYTHONPATH"])
    command = [sys.executable, "-c", PRINTING, kit.name]
    with losing_its_output(command, how, (tmp_path / "started").exists) as process:
        assert process.wait(DEADLINE) == code
    assert load_weights("saved")["weight"].item() < 1


@pytest.mark.parametrize("split", ["train", "validation"])
def test_sigterm_that_also_kills_a_loaders_workers_saves(kit, with_helpers, split):
    if kit.is_mlx:
        pytest.skip("needs torch's DataLoader")
    done = run_python("-c", WITH_WORKERS, split, env=with_helpers, start_new_session=True)
    assert (done.returncode, "Traceback" in done.stderr) == (143, False), done.stderr
    assert load_weights("saved")["weight"].item() == pytest.approx(1 - 2 * 0.1)

"""Runs whose length is a fraction of epochs, and whose warm-up is a ratio. An epoch has 8 steps."""

import pytest

from kits import shuffled_batches
from own_code import OwnRuns
from support import Runs
from unified_trainer import InputError, load_config, train
from unified_trainer.jobs.train.dry_run import dry_run

RATIO = "optimizer={schedule: linear, warmup_ratio: 0.2}"


@pytest.fixture
def runs(tmp_path, text):
    pytest.importorskip("torch")
    return Runs(tmp_path, text, "torch")


def test_a_run_goes_on_from_its_config_or_its_folder_and_keeps_its_warmup_when_lengthened(runs):
    settings = RATIO, "training.epochs=1.45", "checkpoint.save_steps=epoch"
    assert "Steps: 1 to 12\n# Warm-up: 3 steps" in dry_run(runs.config("run", *settings))
    runs.train("run", *settings, stop_at=1)
    runs.train("run", *settings, stop_at=2)
    train(load_config(runs.folder / "run"), progress=False)
    assert runs.saved("run") == [1, 2, 8, 12]
    with pytest.raises(InputError, match=r"`optimizer.warmup_ratio` was 0.2 and is now 0.3"):
        runs.train("run", *settings, "optimizer.warmup_ratio=0.3")

    longer = *settings, "training.epochs=2", "optimizer.schedule_steps=16"
    runs.train("run", *longer, stop_at=13)
    runs.train("run", *longer)
    shares = [1 / 3, 2 / 3, 1, *(left / 9 for left in range(9, 0, -1)), 4 / 13, 3 / 13, 2 / 13, 1 / 13]
    assert runs.column("run", "learning_rate") == pytest.approx([0.01 * share for share in shares])


def test_a_branch_keeps_the_warmup_unless_it_has_another_ratio(runs):
    runs.train("parent", RATIO, "training.epochs=0.5")  # 1 of its 4 steps warms up.
    branch = RATIO, f"checkpoint.branch_from={runs.folder / 'parent'}", "training.epochs=3.5"
    runs.train("same", *branch, stop_at=5)
    runs.train("same", *branch, stop_at=6)
    assert runs.column("same", "learning_rate") == pytest.approx([0.01 * 24 / 27, 0.01 * 23 / 27])
    assert "Warm-up: 14 steps" in dry_run(runs.config("other", *branch, "optimizer.warmup_ratio=0.5"))
    with pytest.raises(InputError, match="would end there"):
        runs.train("shorter", *branch, "training.epochs=0.25")


def test_skipped_steps_count_towards_a_fraction_and_its_end_is_evaluated(runs):
    validation = f"data.validation={runs.text}", "evaluation.eval_steps=epoch"
    runs.train("run", "training.epochs=1.25", "data.skip_steps=5", *validation)
    assert [row["step"] for row in runs.rows("run") if "eval_loss" in row] == [3, 5]


def batches():
    return list(shuffled_batches())[:3]


def test_a_data_function_ends_inside_an_epoch_if_it_has_a_length(runs):
    own = OwnRuns(runs.folder, None, runs.backend)
    for name, data in (("rows", "training.batch_size=8"), ("ready", f"model.custom.data={__name__}:batches")):
        own.train(name, data, "training.epochs=1.5", stop_at=4)
        assert own.train(name, data, "training.epochs=1.5").step == 5  # 3 steps in an epoch
    with pytest.raises(InputError, match=r"no length.*`training.epochs`"):
        own.train("spent", "model.custom.data=own_code:spent", "training.epochs=0.5")

"""A run folder that is copied, added to, emptied or built upon loses nothing."""

import errno
import shutil
from pathlib import Path

import numpy as np
import pytest

from support import FIXTURES, Runs, cli, snapshot
from unified_trainer import InputError, load_config, load_weights, train
from unified_trainer.checkpoint import pins
from unified_trainer.jobs.export.export import export

ONE = "checkpoint={save_steps: 2, save_total_limit: 1}"


@pytest.fixture
def runs(tmp_path, text, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Runs(Path(), Path(shutil.copy(text, "text.txt")), "torch")


def go_on(path, *overrides, stop_at=4):
    return train(load_config(path, *overrides), stop_at=stop_at, progress=False)


@pytest.mark.parametrize("named", ["copy", "copy/config.yaml"])
@pytest.mark.parametrize("how", [shutil.copytree, shutil.move])
def test_a_copied_or_moved_run_goes_on_where_it_lies(runs, how, named):
    runs.train("run", ONE, stop_at=2)
    how("run", "copy")
    before = snapshot(Path("run"))
    assert go_on(named).checkpoint == Path("copy/checkpoint-4")
    assert snapshot(Path("run")) == before
    runs.train("whole", ONE, stop_at=4)
    runs.assert_identical("copy", "whole", 4)


def test_the_command_continues_a_copy_of_a_run_in_format_1(runs):
    shutil.copytree(FIXTURES / "v1", "v1")
    before = snapshot(Path("v1/run"))
    shutil.copytree("v1/run", "v1/copy")
    assert load_config("v1/copy/config.yaml").output_dir == Path("v1/copy")
    done = cli("train", "copy", "backend=torch", "--stop-at", 9, cwd="v1")
    assert done.returncode == 0, done.stderr
    assert (runs.saved("v1/copy")[-1], snapshot(Path("v1/run"))) == (9, before)


def test_a_run_finds_its_data_from_another_working_folder_or_inside_itself(runs, monkeypatch):
    Path("all/run").mkdir(parents=True)
    shutil.copy("text.txt", "all/run/held-out.txt")
    runs.train("all/run", "data.validation=all/run/held-out.txt", stop_at=2)
    monkeypatch.chdir("all/run")
    assert go_on(".").step == 4
    monkeypatch.chdir("..")
    shutil.move("run", "moved")
    assert go_on("moved", stop_at=6).step == 6


def test_an_output_dir_that_the_user_has_chosen_holds(runs):
    runs.train("run", stop_at=2)
    assert load_config("run", "output_dir=other").output_dir == Path("other")
    assert load_config(shutil.copy("run/config.yaml", "config.yaml")).output_dir == Path("run")
    file = Path("run/config.yaml")
    file.write_text(file.read_text().replace("output_dir: run", "output_dir: edited"))
    assert (load_config(file).output_dir, load_config("run").output_dir) == (Path("edited"), Path("run"))
    for folder, message in (("run/checkpoint-2", "is a checkpoint"), ("..", "has no run's config.yaml")):
        with pytest.raises(InputError, match=message):
            load_config(folder)


def test_retention_leaves_a_users_files_where_they_are(runs, caplog):
    runs.train("run", ONE, stop_at=2)
    export(Path("run"), Path("run/checkpoint-2/hf"), format="hf")
    Path("run/checkpoint-2/notes.txt").write_text("precious")
    theirs = {path: one for path, one in snapshot(Path("run/checkpoint-2")).items() if "hf" in path.parts}
    for step in (4, 8):
        go_on("run", stop_at=step)
    assert sorted(path.name for path in Path("run/checkpoint-2").iterdir()) == ["hf", "notes.txt"]
    assert (snapshot(Path("run/checkpoint-2/hf")), runs.saved("run")) == (theirs, [2, 8])
    assert "damaged" not in caplog.text
    shutil.rmtree("run/checkpoint-8")
    go_on("run")
    assert Path("run/checkpoint-2.kept/notes.txt").read_text() == "precious"


def test_retention_leaves_another_runs_checkpoint(runs):
    runs.train("other", ONE, stop_at=1)
    runs.train("run", ONE, stop_at=2)
    shutil.move("other/checkpoint-1", "run")
    go_on("run")
    assert runs.saved("run") == [1, 4]


@pytest.mark.parametrize("is_read_only", [False, True])
def test_an_adapter_outlives_the_pruning_of_its_base(runs, monkeypatch, is_read_only):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    if is_read_only:  # Permissions would not stop root.
        monkeypatch.setattr(pins, "_pin", refuse)
    lora = ONE, "model.pretrained=base", "model.lora.rank=2"
    runs.train("base", ONE, stop_at=2)
    runs.train("whole", *lora, stop_at=4)
    runs.train("lora", *lora, stop_at=2)
    weights = load_weights("lora")
    runs.train("base", ONE)
    assert runs.saved("base") == ([12] if is_read_only else [2, 12])
    np.testing.assert_equal(load_weights("lora"), weights)
    runs.train("lora", *lora, stop_at=4)
    runs.assert_identical("lora", "whole", 4)


def test_a_base_is_pruned_once_its_pin_is_removed(runs):
    runs.train("base", ONE, stop_at=2)
    runs.train("lora", "model.pretrained=base", "model.lora.rank=2", stop_at=1)
    Path("base/checkpoint-2/adapters.txt").unlink()
    go_on("base")
    assert runs.saved("base") == [4]


def test_an_adapter_in_format_1_outlives_the_pruning_of_the_base_beside_it(runs, monkeypatch):
    shutil.copytree(FIXTURES / "v1", "v1")
    shutil.copytree(FIXTURES / "lora-v1" / "run", "v1/lora")
    monkeypatch.chdir("v1")
    weights = load_weights("lora")
    go_on("run", "backend=torch", ONE, stop_at=None)
    np.testing.assert_equal(load_weights("lora"), weights)


def test_the_logs_of_deleted_checkpoints_are_kept_aside(runs):
    pytest.importorskip("tensorboard")
    logs = "config.yaml", "metrics.jsonl", "metrics.csv", "starts.jsonl"
    for number in (1, 2):
        runs.train("run", "loggers=csv,tensorboard", stop_at=4)
        files = [*logs, *(path.relative_to("run") for path in Path("run/tensorboard").iterdir())]
        before = [Path("run", name).read_bytes() for name in files]
        for step in runs.saved("run"):
            shutil.rmtree(f"run/checkpoint-{step}")
        go_on("run", stop_at=1)
        assert [Path(f"run/earlier-{number}", name).read_bytes() for name in files] == before
        assert runs.column("run", "step") == [1]


def test_the_rows_after_the_checkpoint_that_is_left_are_kept_aside(runs):
    runs.train("run", "checkpoint.save_steps=2", stop_at=4)
    rows = Path("run/metrics.jsonl").read_text().splitlines()
    shutil.rmtree("run/checkpoint-4")
    go_on("run", stop_at=3)
    assert Path("run/metrics.superseded.jsonl").read_text().splitlines() == rows[2:]

"""A run knows its own mirror, and leaves everything else alone."""

import json
import shutil
from collections import Counter
from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem

from support import FIXTURES, Runs, snapshot, write_text
from unified_trainer import InputError, RunError, load_config, load_weights, train
from unified_trainer.jobs.train.dry_run import dry_run
from unified_trainer.jobs.train.saving import RunSaver

ONE = ("backend=torch", "checkpoint={save_steps: 2, save_total_limit: 1}")


@pytest.fixture
def mirror(runs):
    return f"checkpoint.mirror={runs.folder / 'mirror'}"


def refused(runs, message, name, *settings):
    """Assert that the run is refused, in a dry run too, and that no file of any run or mirror changes."""

    def files():
        found = snapshot(runs.folder).items()
        return {path: one for path, one in found if path.name not in (".lock", "tiny.yaml")}

    before = files()
    for job in (dry_run, train):
        with pytest.raises(InputError, match=message):
            job(runs.config(name, *ONE, *settings))
    assert files() == before


@pytest.mark.parametrize(("theirs", "ours"), [(8, 4), (4, 8), (4, 4)])
def test_a_run_with_the_same_settings_is_not_given_anothers_mirror(runs, mirror, theirs, ours):
    runs.train("theirs", *ONE, mirror, f"training.max_steps={theirs}")
    runs.train("ours", *ONE, f"training.max_steps={ours}")
    refused(runs, "holds another run than", "ours", mirror, f"training.max_steps={ours}")


def test_an_empty_folder_fetches_only_the_run_that_its_config_asks_for(runs, mirror):
    runs.train("first", *ONE, mirror, stop_at=4)
    other = write_text(runs.folder / "other.txt", 900)
    for change, message in {
        "training.precision=bf16": "`training.precision` was fp32 and is now bf16",
        "training.max_steps=6": "`training.max_steps` was 12 and is now 6",
        "training.max_steps=20": "its rate is zero after step 12",
        "optimizer.schedule_steps=30": "`optimizer.schedule_steps` was 12",
        f"data.train={other}": "is not what the mirror .* was trained on",
    }.items():
        refused(runs, message, "new", mirror, change)
    assert "Steps: 5 to 12" in dry_run(runs.config("new", *ONE, mirror))
    runs.train("new", *ONE, mirror, stop_at=4)
    assert runs.train("new", *ONE, mirror, "training.precision=bf16", stop_at=5).step == 5


@pytest.mark.parametrize("has_lock_file", [True, False])
def test_another_runs_folder_is_no_mirror(runs, has_lock_file):
    runs.train("theirs", *ONE, "checkpoint.save_total_limit=null", stop_at=6)
    if not has_lock_file:
        (runs.folder / "theirs" / ".lock").unlink()
    refused(runs, "is a run's own folder", "new", f"checkpoint.mirror={runs.folder / 'theirs'}")


def test_copies_that_have_gone_different_ways_share_no_mirror(runs, mirror):
    runs.train("run", *ONE, mirror, stop_at=2)
    for copy in ("behind", "ahead"):
        shutil.copytree(runs.folder / "run", runs.folder / copy)
    runs.train("ahead", *ONE, stop_at=8)
    runs.train("run", *ONE, mirror, "training.precision=bf16", stop_at=6)
    refused(runs, "at step 3, `training.precision` was fp32 in one and bf16", "ahead", mirror)
    refused(runs, "`training.precision` was bf16 and is now fp32", "behind", mirror)


def test_a_finished_run_is_not_replaced_by_a_copy_that_went_further(runs, mirror):
    settings = mirror, "optimizer.schedule=constant"
    runs.train("run", *ONE, *settings, "training.max_steps=4")
    shutil.copytree(runs.folder / "run", runs.folder / "copy")
    runs.train("copy", *ONE, *settings)
    refused(runs, "`training.max_steps` was 12 and is now 4", "run", *settings, "training.max_steps=4")
    assert runs.saved("mirror") == [4, 12]


def test_a_run_does_not_follow_a_copy_that_was_annealed_early(runs, mirror):
    runs.train("run", *ONE, mirror, stop_at=4)
    shutil.copytree(runs.folder / "run", runs.folder / "copy")
    runs.train("copy", *ONE, mirror, "training.max_steps=8", "optimizer.schedule_steps=8")
    refused(runs, "went on with `optimizer.schedule_steps` 8, not 12", "run", mirror)


def test_a_mistyped_url_a_file_and_a_checkpoint_are_no_mirror(runs, monkeypatch):
    monkeypatch.chdir(runs.folder)
    runs.train("other", *ONE, stop_at=2)
    for url, message in {
        "s3:/runs/a": "would be a local folder",
        "other/config.yaml": "is a file",
        "other/checkpoint-2": "is a checkpoint",
    }.items():
        refused(runs, message, "run", f"checkpoint.mirror={url}")


def test_a_run_does_not_go_on_from_a_later_checkpoint_of_another(runs):
    runs.train("run", *ONE, stop_at=2)
    runs.train("other", *ONE, stop_at=6)
    shutil.copytree(runs.folder / "other" / "checkpoint-6", runs.folder / "run" / "checkpoint-6")
    refused(runs, "checkpoint-6 is from another run than checkpoint-2", "run")


def test_a_machine_whose_last_checkpoint_never_arrived_follows_the_mirror(runs, mirror):
    runs.train("first", *ONE, mirror, stop_at=2)
    runs.train("first", *ONE, stop_at=4)
    runs.train("second", *ONE, mirror, stop_at=8)
    runs.train("first", *ONE, mirror)
    runs.train("whole", *ONE)
    runs.assert_identical("first", "whole", 12)


def during_step(monkeypatch, step, action):
    """Do something while the next run is going, just before it saves this step."""
    save, actions = RunSaver.save, [action]

    def saving(self, state):
        if state.step == step and actions:
            self.checkpoints.mirror._thread.submit(int).result()
            actions.pop()()
        save(self, state)

    monkeypatch.setattr(RunSaver, "save", saving)


def contents(url):
    files, root = fsspec.url_to_fs(url, use_listings_cache=False)
    return {path.removeprefix(f"{root}/"): files.cat_file(path) for path in files.find(root)}


@pytest.mark.parametrize(("step", "other"), [(2, "seed=1"), (4, "seed=42")], ids=["another", "itself"])
def test_of_two_processes_only_one_writes_to_a_mirror(runs, url, monkeypatch, step, other):
    settings, left = (*ONE, f"checkpoint.mirror={url}"), []

    def overtake():
        runs.train("fast", *settings, other, stop_at=6)
        left.append(contents(url))

    during_step(monkeypatch, step, overtake)
    with pytest.raises(RunError, match="Another process has begun to write"):
        runs.train("slow", *settings, stop_at=8)
    assert (runs.saved("slow"), [contents(url)]) == ([8], left)


def test_fetching_from_the_mirror_does_not_disturb_a_run_that_is_going(runs, mirror, monkeypatch):
    during_step(monkeypatch, 4, lambda: runs.train("look", *ONE, mirror, stop_at=2))
    runs.train("run", *ONE, mirror, stop_at=6)
    assert (runs.saved("look"), runs.saved("mirror")) == ([2], [6])


def test_a_mirror_that_is_emptied_under_a_run_is_filled_again(runs, mirror, monkeypatch):
    during_step(monkeypatch, 4, lambda: shutil.rmtree(runs.folder / "mirror"))
    runs.train("run", *ONE, mirror, "checkpoint.save_total_limit=null", stop_at=6)
    assert runs.saved("mirror") == [2, 4, 6]


def test_retention_leaves_a_users_files_in_the_mirror(runs, url):
    settings = *ONE, f"checkpoint.mirror={url}"
    runs.train("run", *settings, stop_at=2)
    theirs = ["checkpoint-1/notes.txt", "checkpoint-2/export/model.safetensors", "checkpoint-2/notes.txt"]
    for name in theirs:
        with fsspec.open(f"{url}/{name}", "w") as file:
            file.write("theirs")
    runs.train("run", *settings, stop_at=4)
    runs.train("new", *settings, stop_at=6)
    assert sorted(name for name in contents(url) if "/" in name and "checkpoint-6" not in name) == theirs


def test_the_mirror_keeps_an_adapters_base(runs, mirror):
    runs.train("base", *ONE, mirror, stop_at=2)
    runs.train("lora", *ONE, f"model.pretrained={runs.folder / 'base'}", "model.lora.rank=2", stop_at=1)
    runs.train("base", *ONE, mirror, stop_at=4)
    runs.train("new", *ONE, mirror, stop_at=6)
    assert runs.saved("mirror") == runs.saved("new") == [2, 6]


def test_a_new_run_keeps_the_rows_in_a_mirror_without_checkpoints(runs, mirror):
    runs.train("first", *ONE, mirror, stop_at=2)
    shutil.rmtree(runs.folder / "mirror" / "checkpoint-2")
    runs.train("new", *ONE, mirror, "seed=1", stop_at=2)
    assert (runs.rows("mirror/earlier-1"), runs.rows("mirror")) == (runs.rows("first"), runs.rows("new"))


@pytest.mark.parametrize("url", ["s3://rnus", "s3://rnus/a/run"])
def test_a_mistyped_bucket_is_refused_and_not_created(runs, s3, url):
    with pytest.raises(InputError, match="there is no bucket named rnus"):
        runs.train("run", *ONE, f"checkpoint.mirror={url}")
    assert (fsspec.filesystem("s3").ls("", refresh=True), runs.saved("run")) == (["runs"], [])


def test_keys_that_are_limited_to_a_prefix_work(runs, s3, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf["s3"], "key", "made-up-for-team")
    with pytest.raises(PermissionError):
        fsspec.filesystem("s3").ls("runs")
    settings = *ONE, "checkpoint.mirror=s3://runs/team/run"
    runs.train("first", *settings, stop_at=4)
    runs.train("second", *settings, stop_at=6)
    assert runs.rows("second")[:4] == runs.rows("first")
    assert {name.partition("/")[0] for name in contents("s3://runs/team/run") if "/" in name} == {
        "checkpoint-6"
    }


@pytest.mark.parametrize("retention", ["{}", "{save_total_limit: 1, keep_every: 1}"])
def test_a_save_takes_as_many_operations_however_many_checkpoints_are_kept(runs, monkeypatch, retention):
    calls = Counter()

    def count(name, method):
        monkeypatch.setattr(
            LocalFileSystem, name, lambda *given, **named: calls.update([name]) or method(*given, **named)
        )

    for name in ("ls", "find", "exists", "cat_file", "open", "mv", "rm_file"):
        count(name, getattr(LocalFileSystem, name))
    monkeypatch.setattr(LocalFileSystem, "find", without_counting(LocalFileSystem.find, calls))
    settings = "backend=torch", "training.max_steps=40", "checkpoint.save_steps=1", f"checkpoint={retention}"
    counts = []
    for kept in (2, 25):
        runs.train("run", *settings, f"checkpoint.mirror={runs.folder / 'mirror'}", stop_at=kept)
        calls.clear()
        runs.train("run", *settings, f"checkpoint.mirror={runs.folder / 'mirror'}", stop_at=kept + 1)
        counts.append(dict(calls))
    assert runs.saved("mirror") == list(range(1, 27))
    assert counts[0] == counts[1] != {}


def without_counting(find, calls):
    """Count a recursive listing as one operation, as it is in a bucket."""

    def counted_once(*given, **named):
        before = calls.copy()
        found = find(*given, **named)
        calls.clear()
        calls.update(before + Counter(["find"]))
        return found

    return counted_once


@pytest.fixture
def frozen(tmp_path, monkeypatch):
    for name in ("v1", "mirror-v1", "mirror-v2"):
        shutil.copytree(FIXTURES / name, tmp_path / name)
    monkeypatch.chdir(tmp_path / "mirror-v1")
    return Runs(Path(), Path("../v1/text.txt"), "torch")


def go_on(*overrides, stop_at=None):
    return train(load_config("run.yaml", *overrides), stop_at=stop_at, progress=False)


@pytest.mark.parametrize(("version", "folder"), [(1, "run"), (1, "new"), (2, "new")])
def test_a_frozen_mirror_goes_on(frozen, monkeypatch, version, folder):
    monkeypatch.chdir(f"../mirror-v{version}")
    go_on(f"output_dir={folder}")
    np.testing.assert_allclose(frozen.column(folder), np.loadtxt("../mirror-v1/losses.txt"), atol=1e-5)
    assert frozen.saved(folder) == frozen.saved("mirror") == [8]
    np.testing.assert_equal(load_weights("mirror"), load_weights(folder))
    identity = frozen.manifest("mirror", 8)["identity"]
    assert json.loads(Path("mirror/mirror.json").read_text())["run_id"] == identity["id"]
    if version == 2:
        assert identity == Runs(FIXTURES / "mirror-v2", None, None).manifest("mirror", 4)["identity"]


def test_copies_from_format_1_know_each_other_after_both_have_got_an_id(frozen):
    go_on("checkpoint.mirror=null", stop_at=3)
    go_on("output_dir=new", stop_at=6)
    assert go_on().step == 8


@pytest.mark.parametrize("has_gone_on", [False, True])
def test_a_foreign_mirror_in_format_1_is_refused(frozen, has_gone_on):
    go_on("output_dir=young", "checkpoint.mirror=null", stop_at=2)
    if has_gone_on:
        go_on("output_dir=twin", "checkpoint.mirror=null", stop_at=6)
    before = snapshot(Path("mirror")), snapshot(Path("run")), frozen.saved("twin")
    for overrides, message in (
        (["output_dir=twin"], "holds another run"),
        (["output_dir=young"], "holds another run"),
        (["output_dir=new", "training.precision=bf16"], "`training.precision` was fp32"),
        (["output_dir=new", "checkpoint.mirror=run"], "is a run's own folder"),
    ):
        with pytest.raises(InputError, match=message):
            go_on(*overrides)
    assert (snapshot(Path("mirror")), snapshot(Path("run")), frozen.saved("twin")) == before


def test_a_run_that_ends_inside_an_epoch_is_fetched_and_spared_as_any_other(runs, mirror):
    settings = *ONE, mirror, "optimizer={schedule: constant, warmup_ratio: 0.5}"
    runs.train("run", *settings, "training.epochs=0.5")
    refused(runs, "`training.epochs` was 0.5 and is now 0.25", "new", *settings, "training.epochs=0.25")
    runs.train("new", *settings, "training.epochs=1", "optimizer.schedule_steps=8")
    assert runs.column("new", "learning_rate") == pytest.approx([0.005] + [0.01] * 7)
    assert runs.saved("mirror") == [4, 8]

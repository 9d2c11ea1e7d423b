"""The store and the format, on copies of a frozen run. None of this needs a framework."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from support import FIXTURES, cli, flip_a_byte, snapshot
from toys import Arrays
from unified_trainer import InputError, load_config, load_weights, train
from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.manifest import RunState, write_manifest
from unified_trainer.checkpoint.run_folder import RunFolder
from unified_trainer.checkpoint.writer import CheckpointWriter, WriteOptions
from unified_trainer.jobs.export.export import export
from unified_trainer.loggers.starts import read_starts, record_start
from unified_trainer.utils.files import sync

RUN, SAVED = Path("run"), Path("run/checkpoint-8")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "v1", tmp_path / "v1"))


def go_on(*overrides, stop_at=None):
    return train(load_config("run/config.yaml", "backend=auto", *overrides), stop_at=stop_at)


def test_the_frozen_starts_open_and_a_new_one_replaces_those_whose_steps_are_lost():
    shutil.copy(FIXTURES / "starts-v1" / "starts.jsonl", RUN)
    starts = [(one.step, one.backend, one.devices, one.after) for one in read_starts(RUN)]
    assert starts == [(0, "mlx", 1, None), (8, "torch", 3, "mlx"), (9, "torch", 1, "torch")]
    record_start(RUN, 8, "jax", 1, after="mlx")
    assert [(one.step, one.backend) for one in read_starts(RUN)] == [(0, "mlx"), (8, "jax")]


def test_format_1_opens_whole():
    checkpoint = Checkpoint(SAVED)
    checkpoint.verify()
    assert (checkpoint.manifest.step, checkpoint.manifest.updates, checkpoint.manifest.loop.best.step) == (
        8,
        8,
        8,
    )
    assert list(checkpoint.manifest.tensors) == [
        "weights",
        "ema",
        "optimizer.exp_avg",
        "optimizer.exp_avg_sq",
    ]
    for loaded, file in ((load_weights(RUN), "model"), (load_weights(SAVED, ema=True), "ema")):
        np.testing.assert_equal(loaded, load_file(SAVED / f"{file}.safetensors"))
    assert set(load_weights(RUN)) == {p.name for p in checkpoint.manifest.config.model.parameters()}


def test_a_transposed_array_is_stored_by_its_values_and_readable_like_other_files():
    manifest = Checkpoint(SAVED).manifest
    state = RunState(**{name: getattr(manifest, name) for name in RunState.model_fields})
    matrix = np.arange(6, dtype=np.float32).reshape(2, 3).T
    CheckpointWriter().save(Path("copy"), state, Arrays(m=matrix), ["weights"])
    np.testing.assert_equal(load_weights("copy"), {"m": matrix})
    Path("plain").touch()
    assert {path.stat().st_mode for path in Path("copy").iterdir()} == {Path("plain").stat().st_mode}


def test_a_process_that_does_not_commit_leaves_the_safetensors_files_to_the_one_that_does():
    manifest = Checkpoint(SAVED).manifest
    state = RunState(**{name: getattr(manifest, name) for name in RunState.model_fields})
    (scratch := Path(".copy.partial")).mkdir()
    CheckpointWriter(WriteOptions(is_main=False)).save(Path("copy"), state, Arrays(m=np.ones(2)), ["weights"])
    assert not list(scratch.iterdir())


def edit_manifest(**changes):
    path = SAVED / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "damage",
    [
        lambda: flip_a_byte(SAVED / "model.safetensors"),
        lambda: flip_a_byte(SAVED / "tokenizer.json"),
        lambda: os.truncate(SAVED / "ema.safetensors", 10),
        lambda: (SAVED / "optimizer.exp_avg_sq.safetensors").unlink(),
        lambda: (SAVED / "manifest.json").unlink(),
        lambda: os.truncate(SAVED / "manifest.json", 100),
        lambda: (SAVED / "manifest.json").write_text("[]"),
        lambda: edit_manifest(updates=7),
    ],
)
def test_with_no_whole_checkpoint_a_run_never_starts_afresh(damage):
    metrics = (RUN / "metrics.jsonl").read_bytes()
    damage()
    for _ in range(2):
        with pytest.raises(InputError, match=r"no whole checkpoint left, only checkpoint-8.damaged"):
            go_on()
    assert (RUN / "checkpoint-8.damaged").is_dir()
    assert (RUN / "metrics.jsonl").read_bytes() == metrics


def test_a_second_damaged_copy_does_not_replace_the_first():
    for _ in range(2):
        (RUN / "checkpoint-9").mkdir()
        assert RunFolder(RUN).newest_intact().path == SAVED
    assert sorted(path.name for path in RUN.glob("*damaged*")) == [
        "checkpoint-9.damaged",
        "checkpoint-9.damaged.2",
    ]


def test_a_reader_reports_damage_and_changes_nothing():
    flip_a_byte(SAVED / "model.safetensors")
    before = snapshot(RUN)
    with pytest.raises(InputError, match=r"model.safetensors does not match its checksum"):
        load_weights(RUN)
    with pytest.raises(InputError, match=r"`checkpoint.branch_from`: .* is damaged"):
        go_on("output_dir=branch", "checkpoint.branch_from=run")
    assert snapshot(RUN) == before


def test_a_newer_format_is_not_taken_for_damage():
    edit_manifest(format_version=3)
    with pytest.raises(InputError, match=r"format version 3.*Upgrade"):
        go_on()
    assert SAVED.is_dir()


def test_other_text_or_another_next_batch_is_refused():
    Path("edited.txt").write_bytes(b"T" + Path("text.txt").read_bytes()[1:])
    with pytest.raises(InputError, match=r"`data.train`: the text of edited.txt .*branch_from"):
        go_on("data.train=edited.txt")
    manifest = Checkpoint(SAVED).manifest
    data = manifest.data.model_copy(update={"next_batch_sha256": "0"})
    write_manifest(SAVED, manifest.model_copy(update={"data": data}))
    with pytest.raises(InputError, match="The next batch is not the one"):
        go_on()


def test_a_step_that_is_reached_needs_no_backend():
    result = go_on(stop_at=8)
    assert (result.step, result.finished, result.checkpoint) == (8, False, SAVED)


def test_one_process_owns_a_run():
    with RunFolder(RUN).lock():
        second = cli("train", "run/config.yaml", "backend=auto")
    assert second.returncode == 2
    assert "Another process is training in run" in second.stderr


@pytest.mark.parametrize("name", ["config.yaml", "metrics.csv", "checkpoint-500/model.safetensors"])
def test_a_folder_with_someone_elses_files_is_refused(name):
    Path("mine", name).parent.mkdir(parents=True)
    Path("mine", name).write_text("precious")
    before = snapshot(Path("mine"))
    with pytest.raises(InputError, match="no run of unified-trainer wrote"):
        go_on("output_dir=mine")
    assert snapshot(Path("mine")) == before


@pytest.mark.parametrize(
    ("override", "message"),
    [("output_dir=run", "new `output_dir`"), ("training.max_steps=8", "starts at step 8")],
)
def test_a_branch_needs_a_folder_and_steps_of_its_own(override, message):
    with pytest.raises(InputError, match=message):
        go_on("output_dir=branch", f"checkpoint.branch_from={SAVED}", override)


def test_an_export_never_overwrites():
    export(RUN, Path("out/hf"), format="hf", dtype="fp16")
    assert {tensor.dtype.name for tensor in load_file("out/hf/model.safetensors").values()} == {"float16"}
    before = snapshot(Path("out"))
    with pytest.raises(InputError, match="exists already"):
        export(RUN, Path("out/hf"), format="hf")
    assert snapshot(Path("out")) == before


@pytest.mark.parametrize(
    ("platform", "expected"), [("darwin", ["read", "full", "read", "full"]), ("win32", ["write"])]
)
def test_a_file_reaches_the_disk_on_other_systems_too(tmp_path, monkeypatch, platform, expected):
    fcntl, calls = pytest.importorskip("fcntl"), []
    control = fcntl.fcntl
    (file := tmp_path / "file").touch()
    with monkeypatch.context() as patch:
        patch.setattr("sys.platform", platform)
        patch.setattr(fcntl, "F_FULLFSYNC", "full", raising=False)
        patch.setattr(fcntl, "fcntl", lambda _, command: calls.append(command))
        patch.setattr(
            os,
            "fsync",
            lambda one: calls.append("write" if control(one, fcntl.F_GETFL) & os.O_RDWR else "read"),
        )
        sync(file)
        sync(tmp_path)
    assert calls == expected

"""`training.precision: auto` in whole runs. Only the backend's answer about its device is replaced."""

import shutil

import pytest

from own_code import OwnRuns
from support import FIXTURES
from unified_trainer import load_config, train
from unified_trainer.engine.device import DeviceInfo
from unified_trainer.jobs.train.dry_run import dry_run
from unified_trainer.plugins.backends import find_backend

H100, T4 = DeviceInfo("cuda", 80 << 30, has_bf16=True), DeviceInfo("cuda", 15 << 30)


@pytest.fixture
def move_to(backend, monkeypatch):
    return lambda device: monkeypatch.setattr(find_backend(backend).load(), "device_info", lambda: device)


def test_a_run_records_what_it_chose_and_keeps_it_on_any_device(runs, move_to, caplog):
    caplog.set_level("INFO", "unified_trainer")
    auto, mirror = "training.precision=auto", f"checkpoint.mirror={runs.folder / 'mirror'}"
    move_to(T4)
    assert "  precision: fp16\n" in dry_run(runs.config("run", auto))
    runs.train("run", auto, mirror, stop_at=1)
    assert "`training.precision` is auto, which is fp16 on a GPU without bf16." in caplog.text
    assert load_config(runs.folder / "run").training.precision == "fp16"

    move_to(H100)
    assert "  precision: fp16\n" in dry_run(runs.config("run", auto))
    branch = f"checkpoint.branch_from={runs.folder / 'run'}"
    assert "  precision: bf16\n" in dry_run(runs.config("branch", auto, branch))
    runs.train("fetched", auto, mirror, stop_at=2)
    assert runs.column("fetched", "loss_scale") == [32768, 32768]
    [stage] = runs.manifest("fetched", 2)["identity"]["stages"]
    assert stage["settings"]["training.precision"] == "fp16"


def test_a_run_from_an_earlier_release_stays_in_fp32(runs, move_to, monkeypatch, backend):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "v1", runs.folder / "v1"))
    move_to(H100)
    config = load_config("run", "training.precision=auto", f"backend={backend}")
    assert "  precision: fp32\n" in dry_run(config)


def test_a_model_of_your_own_stays_in_fp32(tmp_path, move_to, backend):
    runs = OwnRuns(tmp_path, None, backend)
    move_to(H100)
    train(runs.config("run", "training.precision=auto"), stop_at=1, progress=False)
    assert runs.manifest("run", 1)["config"]["training"]["precision"] == "fp32"

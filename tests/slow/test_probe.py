"""A hand-over is checked on several devices too."""

import os

import pytest

from probed_ports import ProbedRuns
from support import ROOT, cli

pytestmark = pytest.mark.slow
CHECKED = "On the checkpoint's probe"


def leg(runs, *overrides, stop_at):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    return cli("train", *runs.arguments("run", *overrides), "--stop-at", stop_at, env=environment)


def test_several_processes_record_a_probe_and_refuse_a_wrong_port(tmp_path):
    runs, two = ProbedRuns(tmp_path, None, None), "parallel.devices=2"
    assert leg(runs, "backend=torch", two, stop_at=2).returncode == 0
    done = leg(runs, "backend=mlx", two, stop_at=4)
    assert (done.returncode, CHECKED in done.stderr) == (0, True), done.stderr
    done = leg(runs, "backend=torch", two, "model.custom.torch.model=probed_ports:ChannelsFirst", stop_at=6)
    assert (done.returncode, f"parity {tmp_path / 'own.yaml'} " in done.stderr) == (2, True), done.stderr


def test_a_sharded_model_computes_the_probe_of_a_whole_one(runs):
    sharded = ("parallel.devices=2", "parallel.strategy=fsdp")
    assert leg(runs, "backend=torch", *sharded, stop_at=2).returncode == 0
    for stop_at, settings in enumerate([("backend=jax", *sharded), ("backend=mlx",)], 3):
        done = leg(runs, *settings, stop_at=stop_at)
        assert (done.returncode, CHECKED in done.stderr) == (0, True), done.stderr

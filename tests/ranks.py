"""Runs on several devices, as real processes over loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from support import DEADLINE, GPUS, variables_for

HELD_OUT = ("data.validation_fraction=0.1", "evaluation.eval_steps=4")
TWO_GROUPS = "parallel={devices: 4, strategy: fsdp, shard_size: 2}"
ENDLESS = ("training.max_steps=1000000", "checkpoint.save_steps=3", "checkpoint.save_total_limit=2")


def command_of(runs, name, *overrides):
    return [sys.executable, "-m", "unified_trainer", "train", *runs.arguments(name, *overrides)]


@contextmanager
def running(command, log, **options):
    """In a session of its own, which is killed afterwards."""
    with log.open("a") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True, **options)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def finish(runs, name, *overrides):
    settings = [override for override in overrides if "=" in override and override[0] != "-"]
    environment = os.environ | (variables_for(runs.config(name, *settings).parallel.devices) if GPUS else {})
    with running(command_of(runs, name, *overrides), log := runs.folder / "log", env=environment) as process:
        assert process.wait(DEADLINE) == 0, log.read_text()


def assert_alike(runs, one, other):
    for key in ("step", "loss", "grad_norm", "eval_loss", "eval_bits_per_byte"):
        assert runs.column(one, key) == pytest.approx(runs.column(other, key), abs=1e-4, rel=1e-3), key


def wait_for(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def wait_for_a_save(runs, name, process):
    before = max(runs.saved(name), default=0)
    wait_for(lambda: max(runs.saved(name), default=0) > before or process.poll() is not None)
    assert process.poll() is None, (runs.folder / "log").read_text()


def children_of(process):
    return list(map(int, Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()))


def has_ended(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] == "Z"
    return True


def as_slurm_would(folder, count):
    """The environment of each task. MLX has variables of its own."""
    servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [server.getsockname()[1] for server in servers]
    for server in servers:
        server.close()
    (hosts := folder / "hosts.json").write_text(json.dumps([[f"127.0.0.1:{port}"] for port in ports]))
    shared = {"SLURM_STEP_NUM_TASKS": str(count), "SLURM_STEP_NODELIST": "127.0.0.[1-2]"}
    shared |= {"MASTER_PORT": str(ports[0]), "GLOO_SOCKET_IFNAME": "lo", "MLX_HOSTFILE": str(hosts)}
    names = ("SLURM_PROCID", "SLURM_LOCALID", "MLX_RANK")
    return [{**os.environ, **shared, **dict.fromkeys(names, str(rank))} for rank in range(count)]

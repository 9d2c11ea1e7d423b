"""Several processes where torch or the system lacks something, as on Windows."""

import os
import random
import signal

import pytest

torch = pytest.importorskip("torch")

from rank_threads import on_all, thread_worlds
from ranks import ENDLESS, command_of, running, wait_for_a_save
from support import DEADLINE
from unified_trainer import InputError
from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer_torch import distributed

SIGNALS_AS_ON_WINDOWS = """\
import signal, subprocess
del signal.pthread_kill, signal.pthread_sigmask, signal.SIGHUP
subprocess.Popen.terminate = subprocess.Popen.kill
"""


@pytest.mark.skipif(torch.distributed.is_nccl_available(), reason="needs a torch without NCCL")
def test_gpus_without_nccl_get_gloo_and_no_shards(monkeypatch, caplog):
    monkeypatch.setattr(distributed, "best_device", lambda: torch.device("cuda", 0))
    backend = distributed._choose_backend(DeviceAssignment(2))
    assert torch.distributed.BackendConfig(backend).get_device_backend_map()["cuda"] == "gloo"
    assert "without NCCL" in caplog.text
    with pytest.raises(InputError, match=r"`parallel.strategy` is fsdp, which needs NCCL"):
        distributed._choose_backend(DeviceAssignment(2, shard_size=2))


def test_ctrl_c_saves_where_a_process_cannot_be_sent_a_signal(runs, monkeypatch):
    (site := runs.folder / "site").mkdir()
    (site / "sitecustomize.py").write_text(SIGNALS_AS_ON_WINDOWS)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    command = command_of(runs, "run", "backend=torch", "parallel.devices=2", *ENDLESS)
    with running(command, log := runs.folder / "log") as process:
        wait_for_a_save(runs, "run", process)
        process.send_signal(signal.SIGINT)
        assert process.wait(DEADLINE) == 130, log.read_text()
    assert f"saved at step {runs.saved('run')[-1]}." in log.read_text()
    assert runs.saved("run")[-1] == runs.column("run", "step")[-1]


@pytest.mark.parametrize("size", [0, 3000, 600_000])
def test_values_of_unlike_sizes_reach_every_rank(size):
    values = [None, random.Random(0).randbytes(size).hex(), [1.5, "é"]]
    found = on_all(lambda world: world.gather_values(values[world.rank_info.rank]), thread_worlds(3))
    assert found == [values] * 3

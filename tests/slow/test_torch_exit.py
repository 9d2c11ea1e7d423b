"""The ranks of a torch run end cleanly, even if Gloo's threads are the last to get a core."""

import sys

import pytest

from support import run_python

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's scheduler")]

LATE_THREADS = """\
import ctypes, gc, os, sys, tempfile
import torch
from unified_trainer.distributed.world import RENDEZVOUS, RankInfo
from unified_trainer_torch.distributed import init_distributed

def run_rank(rank):
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[rank % len(cores)]})
    world = init_distributed(RankInfo(rank=rank, processes=2), None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(torch.distributed.group.WORLD))  # As a device mesh keeps it
    for thread in set(map(int, os.listdir("/proc/self/task"))) - {os.getpid()}:
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
    assert world.gather(rank) == [0, 1]
    world.shutdown()
    sys.exit(0)

os.environ["CUDA_VISIBLE_DEVICES"] = ""
torch.set_num_threads(1)
gc.freeze()
for _ in range(20):
    os.environ[RENDEZVOUS] = tempfile.mkdtemp(dir=".")
    for child in [os.fork() or run_rank(rank) for rank in range(2)]:
        print(os.waitpid(child, 0)[1], flush=True)
"""


def test_no_rank_aborts_as_python_exits(tmp_path):
    done = run_python("-c", LATE_THREADS, cwd=tmp_path)
    assert done.stdout.split() == ["0"] * 40, done.stderr

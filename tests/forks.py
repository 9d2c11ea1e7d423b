"""Ranks of torch that are forked from one server, which saves each the seconds of its imports."""

import multiprocessing
import os
import tempfile
import time
from multiprocessing.connection import wait

from support import DEADLINE, variables_for
from unified_trainer import train
from unified_trainer.distributed.world import RENDEZVOUS

PRELOADED = ["unified_trainer.jobs.train.train", "pytest", "unified_trainer_torch.sharded", "torch._dynamo"]
"""The server starts at the first call. A file of tests may add to this as it is imported."""


def on_ranks(count, function, *arguments):
    """Call a function in each process. If one fails, the others are ended."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with tempfile.TemporaryDirectory() as folder:
        shared = {RENDEZVOUS: folder, "WORLD_SIZE": str(count), "GLOO_SOCKET_IFNAME": "lo"}
        shared |= variables_for(count)
        ranks = [
            context.Process(target=_as_rank, args=(shared | {"RANK": str(rank)}, function, arguments))
            for rank in range(count)
        ]
        deadline = time.monotonic() + DEADLINE
        try:
            for rank in ranks:
                rank.start()
            while (running := [rank for rank in ranks if rank.is_alive()]) and time.monotonic() < deadline:
                assert not any(rank.exitcode for rank in ranks)
                wait([rank.sentinel for rank in running], 1)
            assert [rank.exitcode for rank in ranks] == [0] * count
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()


def _as_rank(environment, function, arguments):
    os.environ.update(environment)
    function(*arguments)


def train_on_ranks(config, stop_at=None, prepare=None):
    """Train in a process for each device. Each first calls `prepare`."""
    on_ranks(config.parallel.devices, _train, config, stop_at, prepare)


def _train(config, stop_at, prepare):
    if prepare:
        prepare()
    train(config, stop_at=stop_at, progress=False)

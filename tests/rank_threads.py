"""Ranks as threads with real connections, and a count of the bytes that real processes handle."""

import json
import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from unified_trainer.checkpoint.file_tasks import run_part
from unified_trainer.distributed.addresses import LOOPBACK
from unified_trainer.distributed.world import RankInfo, World


def thread_worlds(count):
    by_rank, barrier = [None] * count, threading.Barrier(count, timeout=30)

    def gather(rank, words):
        by_rank[rank] = words
        barrier.wait()
        gathered = np.stack(by_rank)
        barrier.wait()
        return gathered

    return [World.over(partial(gather, rank), RankInfo(rank, count), LOOPBACK) for rank in range(count)]


def on_all(function, worlds):
    with ThreadPoolExecutor(len(worlds)) as threads:
        return list(threads.map(function, worlds))


@contextmanager
def connected(worlds):
    """Yield each rank's `Peers`."""
    with ExitStack() as stack:
        yield on_all(lambda world: stack.enter_context(world.with_peers()).peers, worlds)


@contextmanager
def with_helpers(*views):
    """Yield rank 0's `Peers`. Each other rank sees the run's folder and the mirror that its view names."""
    with connected(thread_worlds(1 + len(views))) as (first, *others):
        for peers, view in zip(others, views, strict=True):
            peers.serve(partial(run_part, *view))
        yield first


NOTE_FILES = """\
import hashlib, json, os, sys
def note(action, path):
    if str(path).endswith(".safetensors"):
        with open(os.environ["NOTES"], "a") as notes:
            print(json.dumps([action, int(os.environ.get("RANK", 0)), str(path)]), file=notes)
digest = hashlib.file_digest
hashlib.file_digest = lambda file, name: note("hashed", file.name) or digest(file, name)
def audit(event, arguments):
    if event == "open" and "w" in (arguments[1] or ""):
        note("wrote", arguments[0])
sys.addaudithook(audit)
"""


class FileNotes:
    """The tensor files that the processes started from here on hash, or write from Python."""

    def __init__(self, folder, monkeypatch):
        (site := folder / "site").mkdir()
        (site / "sitecustomize.py").write_text(NOTE_FILES)
        self.path = site / "notes.jsonl"
        monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
        monkeypatch.setenv("NOTES", str(self.path))

    def bytes_by_rank(self, action, folder, sizes):
        total = Counter()
        for noted, rank, path in map(json.loads, self.path.read_text().splitlines()):
            if noted == action and Path(path).parent == folder:
                total[rank] += sizes[Path(path).name]
        return [total[rank] for rank in range(1 + max(total))]

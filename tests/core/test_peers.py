"""Ranks check a checkpoint between them, find each other, and notice a loss."""

import shutil
import socket
import threading
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rank_threads import connected, on_all, thread_worlds, with_helpers
from support import FIXTURES, flip_a_byte
from unified_trainer.checkpoint.file_tasks import divide, verify_together
from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.manifest import DamagedCheckpoint, FileRecord
from unified_trainer.checkpoint.shared_folder import SharedRunFolder
from unified_trainer.distributed import connections
from unified_trainer.distributed.addresses import listening_host
from unified_trainer.distributed.peers import RankLost

GROUPS = ("model", "ema", "optimizer.exp_avg", "optimizer.exp_avg_sq")


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FIXTURES / "v1" / "run", tmp_path / "run")


@given(st.lists(st.integers(0, 1000), min_size=1), st.integers(1, 9))
def test_each_file_goes_to_one_rank_and_the_parts_differ_by_at_most_one_file(sizes, count):
    files = {f"file-{index}": FileRecord(size=size, sha256="") for index, size in enumerate(sizes)}
    parts = divide(files, count)
    assert sorted(name for part in parts for name in part) == sorted(files)
    totals = [sum(record.size for record in part.values()) for part in parts]
    assert len(totals) == count and max(totals) - min(totals) <= max(sizes)


@pytest.mark.parametrize("group", GROUPS)
def test_damage_in_any_ranks_part_is_found(run, group):
    flip_a_byte(run / "checkpoint-8" / f"{group}.safetensors")

    def verify(world):
        with pytest.raises(DamagedCheckpoint, match=f"{group}.safetensors does not match its checksum"):
            verify_together(Checkpoint(run / "checkpoint-8"), world)

    on_all(verify, thread_worlds(4))
    with with_helpers(*[(run, None)] * 3) as peers:
        assert SharedRunFolder(run, peers).first_intact() is None
    assert (run / "checkpoint-8.damaged").is_dir()


def test_a_rank_without_the_disk_gets_nothing_set_aside(run, tmp_path, caplog):
    with with_helpers((run, None), (tmp_path / "elsewhere", None)) as peers:
        assert SharedRunFolder(run, peers).first_intact().manifest.step == 8
    assert "Rank 2 could not check its part of checkpoint-8 (it does not see the same" in caplog.text


def test_a_rank_that_ends_fails_the_tasks_of_all(run):
    release = threading.Event()
    with connected(thread_worlds(3)) as (first, second, third):
        second.serve(lambda task: release.wait(30))
        answer = first.ask(1, "anything")
        third.close()
        with pytest.raises(RankLost, match=r"Rank 2 at 127.0.0.1 has ended"):
            answer.result(30)
        with pytest.raises(RankLost):
            SharedRunFolder(run, first).first_intact()
        release.set()
    assert (run / "checkpoint-8").is_dir()


def test_an_error_of_a_ranks_own_stays_what_it_is():
    def fail_alone(world):
        with world.with_peers() as joined:
            if world.rank_info.rank == 2:
                raise KeyError("its own")
            has_failed.wait(30)
            joined.shutdown()

    def run_rank(world):
        if world.rank_info.rank < 2:
            return fail_alone(world)
        with pytest.raises(KeyError, match="its own"):
            fail_alone(world)
        return has_failed.set()

    has_failed = threading.Event()
    on_all(run_rank, thread_worlds(3))


def test_only_those_who_know_the_token_are_let_in(monkeypatch):
    call, strangers = connections._call, []

    def after_a_stranger(address, port, greeting):
        strangers.append(call(address, port, b"0" * 32 + greeting[32:]))
        return call(address, port, greeting)

    monkeypatch.setattr(connections, "_call", after_a_stranger)
    with connected(thread_worlds(2)) as (first, second):
        second.serve(str.upper)
        assert first.ask(1, "mine").result(30) == "MINE"
    for stranger in strangers:
        with stranger:
            assert stranger.recv(1) == b""


def test_a_rank_that_cannot_reach_rank_0_is_left_out_with_a_warning(monkeypatch, caplog):
    call = connections._call
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))

        def through_a_firewall(address, port, greeting):
            is_blocked = int(greeting.split()[1]) == 1
            return call(address, closed.getsockname()[1] if is_blocked else port, greeting)

        monkeypatch.setattr(connections, "_call", through_a_firewall)
        with connected(thread_worlds(3)) as (first, *_):
            assert first.helpers == [2]
    assert "by rank 1." in caplog.text


def test_rank_0_listens_everywhere_only_if_other_machines_could_not_reach_it():
    listens = partial(listening_host, "localhost")
    assert listens({}) == listens({"LOCAL_WORLD_SIZE": "2", "WORLD_SIZE": "2"}) == "localhost"
    assert listens({"SLURM_STEP_NUM_NODES": "1"}) == "localhost"
    assert (
        listens({"SLURM_STEP_NUM_NODES": "2"})
        == listens({"LOCAL_WORLD_SIZE": "2", "WORLD_SIZE": "4"})
        == "[::]"
    )
    assert listening_host("10.77.0.1", {"SLURM_STEP_NUM_NODES": "2"}) == "10.77.0.1"

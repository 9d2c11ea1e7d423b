"""Who has which rows, and what launchers say."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from unified_trainer import InputError
from unified_trainer.distributed.world import RankInfo, launched_rank, rendezvous_address


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 4), st.integers(1, 3))
def test_each_row_goes_to_one_process_and_all_take_equal_steps(rows, at_a_time, processes, own):
    shares = [
        RankInfo(rank, processes).assignment(processes * own, one_device_each=False, shard_size=1)
        for rank in range(processes)
    ]
    parts, sizes = zip(*(assignment.micro_batches(rows, at_a_time) for assignment in shares), strict=True)
    taken = [range(rows)[part] for step in zip(*parts, strict=True) for part in step]
    assert [row for part in taken for row in part] == list(range(rows))
    assert len(set(sizes)) == 1 and max(map(len, taken)) <= sizes[0] <= own * at_a_time


def test_what_launchers_say():
    assert launched_rank({"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1"}) == RankInfo(3, 4, 1)
    assert launched_rank({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}) is None  # A batch script, before `srun`
    job = {"SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "8", "SLURM_LOCALID": "1", "SLURM_JOB_ID": "123456"}
    assert launched_rank(job) == RankInfo(5, 8, 1)
    for nodes, first in (("gpu[03-06,09],big1", "gpu03"), ("a,b[1-2]", "a"), ("r[2-3]-ib", "r2-ib")):
        assert rendezvous_address(job | {"SLURM_STEP_NODELIST": nodes}) == (first, 23456)
    with pytest.raises(InputError, match="Set MASTER_ADDR"):
        rendezvous_address({})
    with pytest.raises(InputError, match="started 2 processes"):
        RankInfo(0, 2).assignment(4, one_device_each=True, shard_size=1)


def test_processes_on_one_machine_take_different_gpus():
    place, task = RankInfo(3, 4, 1), {"SLURM_LOCALID": "1"}
    assert (list(place.local_gpus(1, {})), list(place.local_gpus(2, {}))) == ([1], [2, 3])
    assert list(place.local_gpus(1, task | {"CUDA_VISIBLE_DEVICES": "0,1"})) == [1]
    assert list(place.local_gpus(1, task | {"CUDA_VISIBLE_DEVICES": "5"})) == [0]
    assert list(place.local_gpus(1, task | {"CUDA_VISIBLE_DEVICES": "5", "LOCAL_RANK": "1"})) == [1]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("1.5m", 90), ("1h30m", 5400), ("01:30:00", 5400), ("1-00:00:05", 86405)],
)
def test_durations(runs, text, seconds):
    config = runs.config("run", f"training.max_time={text}", f"checkpoint.save_every={text}")
    assert config.training.max_time == config.checkpoint.save_every == seconds

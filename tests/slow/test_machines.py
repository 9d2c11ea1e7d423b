"""Runs across two machines, with the launchers' default settings, and with a link that goes down."""

import json
import sys
import time

import pytest

from machines import ADDRESSES, FIRST, two_machines
from ranks import ENDLESS, HELD_OUT, assert_alike, command_of, wait_for
from support import DEADLINE
from unified_trainer import load_weights

pytestmark = pytest.mark.slow

STATED_SECONDS = 90
"""The time within which docs/devices.md says that both sides end."""

SLOW_TO_SAVE = """\
import ctypes, os
from unified_trainer.cli import main
from unified_trainer.distributed import connections, peers
from unified_trainer.jobs.train.saving import RunSaver
connections.SILENCE_SECONDS, peers.GRACE_SECONDS = 6, 1
save = RunSaver.save
def slowly(self, state):
    if state.step == 3 and os.environ["SLURM_PROCID"] == "0":
        ctypes.PyDLL(None).sleep(35)
    save(self, state)
RunSaver.save = slowly
main()
"""
"""Rank 0 holds the GIL for five times as long as a dead link is given, and for longer than Gloo's default."""


@pytest.fixture
def machines(runs, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    with two_machines(runs.folder) as pair:
        yield pair


def torchrun(command, rank, folder):
    options = ["--nnodes=2", "--nproc-per-node=1", f"--node-rank={rank}"]
    return [sys.executable, "-m", "torch.distributed.run", *options, f"--master-addr={FIRST}", *command[1:]]


def srun(command, rank, folder):
    job = ["SLURM_JOB_ID=7", "SLURM_STEP_NUM_TASKS=2", "SLURM_STEP_NUM_NODES=2", "SLURM_LOCALID=0"]
    return ["env", *job, f"SLURM_STEP_NODELIST={FIRST},second", f"SLURM_PROCID={rank}", *command]


def mlx_launch(command, rank, folder):
    """Set the variables that `mlx.launch` would set through ssh."""
    (hosts := folder / "ring.json").write_text(json.dumps([[f"{address}:32323"] for address in ADDRESSES]))
    return ["env", f"MLX_HOSTFILE={hosts}", f"MLX_RANK={rank}", *command]


def on_both(machines, launcher, command):
    return machines.running(*(launcher(command, rank, machines.folder) for rank in range(2)))


def wait_for_step(runs, machines, processes, step):
    def is_running():
        return all(process.poll() is None for process in processes)

    wait_for(lambda: max(runs.saved("run"), default=0) >= step or not is_running())
    assert is_running(), machines.output()


@pytest.mark.parametrize(
    ("launcher", "case"),
    [
        (torchrun, "backend=torch parallel.devices=2"),
        (torchrun, "backend=torch parallel.devices=2 parallel.strategy=fsdp"),
        (srun, "backend=lightning parallel.devices=2"),
        (srun, "backend=jax parallel.devices=4 parallel.strategy=fsdp"),
        (mlx_launch, "backend=mlx parallel.devices=2"),
    ],
)
def test_two_machines_have_the_losses_of_one_process(runs, machines, launcher, case):
    settings = *HELD_OUT, "checkpoint={save_steps: 4, save_total_limit: 2}"
    runs.train("whole", *settings, "backend=torch")
    command = command_of(runs, "run", *settings, f"checkpoint.mirror={runs.folder / 'mirror'}", *case.split())
    with on_both(machines, launcher, command) as processes:
        assert [process.wait(DEADLINE) for process in processes] == [0, 0], machines.output()
    assert_alike(runs, "run", "whole")
    assert runs.saved("mirror") == runs.saved("run") == [8, 12]
    assert "Warning: " not in machines.output()
    parameters = sum(tensor.size for tensor in load_weights(runs.folder / "whole").values())
    assert machines.bytes_sent() > 12 * 4 * parameters / 2  # At least half of each step's gradients


@pytest.mark.parametrize(
    ("launcher", "backend_name", "strategy"),
    [
        (torchrun, "torch", "data"),
        (torchrun, "torch", "fsdp"),
        (srun, "jax", "fsdp"),
        (mlx_launch, "mlx", "data"),
    ],
)
def test_a_dead_link_ends_both_sides_and_one_machine_goes_on(
    runs, machines, launcher, backend_name, strategy
):
    settings = *ENDLESS, f"backend={backend_name}"
    spread = "parallel.devices=2", f"parallel.strategy={strategy}", "checkpoint.save_async=true"
    with on_both(machines, launcher, command_of(runs, "run", *settings, *spread)) as processes:
        wait_for_step(runs, machines, processes, 6)
        machines.cut_the_link()
        cut_at = time.monotonic()
        for rank, process in enumerate(processes):
            assert process.wait(cut_at + STATED_SECONDS - time.monotonic()) == 1, machines.output()
            print(f"Machine {rank} had ended {time.monotonic() - cut_at:.0f} s after the cut.")
    for rank, log in enumerate(machines.logs):
        ours = log.read_text().partition("Traceback")[0] if launcher is torchrun else log.read_text()
        assert ours.count(f"Error: Rank {1 - rank} at {ADDRESSES[1 - rank]} has not answered") == 1, ours
        assert "Traceback" not in ours and "stack trace" not in ours
    end = runs.saved("run")[-1] + 6
    for name in ("run", "whole"):
        runs.train(name, *settings, stop_at=end)
    assert_alike(runs, "run", "whole")


@pytest.mark.parametrize("backend_name", ["torch", "jax"])
@pytest.mark.parametrize("killed", [0, 1])
def test_a_killed_process_ends_the_other_machine_with_one_message(runs, machines, backend_name, killed):
    command = command_of(runs, "run", *ENDLESS, f"backend={backend_name}", "parallel.devices=2")
    with on_both(machines, srun, command) as processes:
        wait_for_step(runs, machines, processes, 3)
        processes[killed].kill()
        assert processes[1 - killed].wait(30) == 1, machines.output()
    log = machines.logs[1 - killed].read_text()
    assert log.count(f"Error: Rank {killed} at {ADDRESSES[killed]} has ended") == 1, log
    assert "Traceback" not in log


@pytest.mark.parametrize("backend_name", ["torch", "jax"])
def test_a_process_that_is_alive_but_busy_is_waited_for(runs, machines, backend_name):
    arguments = runs.arguments("run", *ENDLESS, f"backend={backend_name}", "parallel.devices=2")
    with on_both(machines, srun, [sys.executable, "-c", SLOW_TO_SAVE, "train", *arguments]) as processes:
        wait_for_step(runs, machines, processes, 9)
        machines.cut_the_link()
        assert [process.wait(15) for process in processes] == [1, 1], machines.output()

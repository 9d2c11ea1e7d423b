"""Every backend on several devices, under each launcher, and with faults."""

import os
import re
import resource
import shlex
import shutil
import signal
import sys
from contextlib import ExitStack

import numpy as np
import pytest

from own_code import OwnRuns
from ranks import (
    ENDLESS,
    HELD_OUT,
    as_slurm_would,
    assert_alike,
    children_of,
    command_of,
    finish,
    has_ended,
    running,
    wait_for,
    wait_for_a_save,
)
from support import DEADLINE, ROOT, shell
from unified_trainer import load_weights
from unified_trainer.checkpoint.run_folder import RunFolder
from unified_trainer.jobs.export.export import export

pytestmark = pytest.mark.slow

THIRTY = (*HELD_OUT, "training.max_steps=30")


FSDP = "parallel.strategy=fsdp"


@pytest.mark.parametrize(
    ("backend_name", "strategy"),
    [
        (name, way)
        for name in ("torch", "lightning", "jax", "mlx")
        for way in ("data", "fsdp")
        if (name, way) != ("mlx", "fsdp")
    ],
)
def test_rwkv_on_two_and_four_devices(runs, backend_name, strategy):
    """With Muon, wherever that can be sharded."""
    settings = [*THIRTY, "model={type: rwkv7, heads: 1, layers: 2}", "training.ema_decay=0.9"]
    settings += ["training.jit_compile=false"] * (backend_name == "mlx")
    settings += ["optimizer.name=muon"] * (strategy == "data" or backend_name == "jax")
    runs.train("whole", *settings, "backend=torch")
    for devices in (2, 4):
        spread = f"backend={backend_name}", f"parallel.devices={devices}", f"parallel.strategy={strategy}"
        finish(runs, name := f"on-{devices}", *settings, *spread)
        assert_alike(runs, name, "whole")
        averages = (load_weights(runs.folder / one, ema=True)["head.weight"] for one in (name, "whole"))
        np.testing.assert_allclose(*averages, atol=1e-3)


def test_shards_change_devices_and_backends_and_are_exported(runs):
    settings = *THIRTY, "model.type=gpt2", "training.activation_checkpointing=true"
    runs.train("whole", *settings, "backend=torch")
    finish(runs, "run", *settings, "backend=torch", "parallel.devices=2", FSDP, "--stop-at=10")
    finish(runs, "run", *settings, "backend=jax", "parallel.devices=4", FSDP, "--stop-at=20")
    runs.train("run", *settings, "backend=mlx")
    assert_alike(runs, "run", "whole")
    export(runs.folder / "run" / "checkpoint-20", runs.folder / "out", format="hf")
    exported, whole = (load_weights(runs.folder / one) for one in ("out", "whole/checkpoint-20"))
    for name in (name for name in whole if whole[name].ndim == 2):
        np.testing.assert_allclose(exported[name], whole[name], atol=1e-3)


@pytest.mark.parametrize("backend_name", ["torch", "jax"])
def test_shards_in_half_precision_skip_an_overflow_together(runs, backend_name):
    settings = (
        f"backend={backend_name}",
        "training.precision=fp16",
        "training.loss_scale=dynamic",
        "training.initial_loss_scale=1e7",
    )
    finish(runs, "run", *settings, "parallel.devices=2", FSDP)
    skipped = runs.column("run", "grad_norm").count(None)
    assert 0 < skipped == 12 - runs.manifest("run", 12)["updates"] < 12
    assert runs.column("run")[-1] < runs.column("run")[0]


def test_a_users_model_on_two_devices(tmp_path, backend, monkeypatch):
    """An epoch's last batch has one row, so one device has none."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    runs = OwnRuns(tmp_path, None, backend)
    settings = "training.batch_size=5", "data.validation_fraction=0.2", "model.args.norm=false"
    runs.train("whole", *settings)
    finish(runs, "run", *settings, "parallel.devices=2")
    assert_alike(runs, "run", "whole")
    assert runs.column("run", "distance") == pytest.approx(runs.column("whole", "distance"), abs=1e-4)
    normed = "training.batch_size=10", "parallel.devices=2", "model.args.dropout=0.5"
    for name, end in (("one", 8), ("parts", 3), ("parts", 8)):
        finish(runs, name, *normed, f"--stop-at={end}")
    runs.assert_identical("one", "parts", 8)


def test_lora_on_packed_examples_changes_devices_and_backends(tmp_path):
    from bases import Bases, FineTunes
    from support import write_questions

    write_questions(rows := tmp_path / "rows.jsonl")
    runs = FineTunes(tmp_path, rows, "torch")
    settings = [*THIRTY, f"model.pretrained={Bases(tmp_path)['llama']}", "model.lora={}", "data.seq_len=64"]
    settings += ["data.prompt_field=question", "data.response_field=answer", "training.batch_size=6"]
    settings += ["optimizer.learning_rate=1e-3"]
    runs.train("whole", *settings)
    legs = [
        ("torch", 2, "data"),
        ("jax", 4, "fsdp"),
        ("mlx", 3, "data"),
        ("lightning", 3, "fsdp"),
        ("jax", 2, "data"),
    ]
    for at, (backend, devices, strategy) in enumerate(legs, 1):
        spread = f"backend={backend}", f"parallel={{devices: {devices}, strategy: {strategy}}}"
        finish(runs, "run", *settings, *spread, f"--stop-at={6 * at}")
    assert_alike(runs, "run", "whole")
    settings += ["model.type=transformers", "training.max_steps=8"]
    runs.train("library", *settings)
    finish(runs, "library-on-two", *settings, "parallel.devices=2")
    assert_alike(runs, "library-on-two", "library")


@pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS")
def test_a_short_fault_drill():
    table = shell("python benchmarks/fault_drill.py --kills 6 --backends torch", ROOT, 900)
    assert re.findall(r"^\| torch \| (.*?) \|.*SIG", table, re.MULTILINE) == ["1", "2", "2, sharded"]


@pytest.mark.parametrize(
    ("backend_name", "launcher"),
    [
        ("torch", "torchrun --nproc-per-node=2 --master-addr=127.0.0.1 --master-port={port}"),
        ("jax", "torchrun --nproc-per-node=2 --master-addr=127.0.0.1 --master-port={port}"),
        (
            "lightning",
            "accelerate launch --multi_gpu --num_processes=2 "
            "--main_process_ip=127.0.0.1 --main_process_port={port}",
        ),
        ("mlx", "mlx.launch --backend ring -n 2 --starting-port {port} -- python"),
    ],
)
def test_under_a_launcher(runs, monkeypatch, backend_name, launcher):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    port = as_slurm_would(runs.folder, 1)[0]["MASTER_PORT"]
    runs.train("whole", *HELD_OUT, "backend=torch")
    command = command_of(runs, "run", *HELD_OUT, f"backend={backend_name}", "parallel.devices=2")
    shell(f"{launcher.format(port=port)} {shlex.join(command[1:])}", runs.folder)
    assert_alike(runs, "run", "whole")


@pytest.mark.parametrize(
    "case",
    [
        "backend=torch parallel.devices=2",
        f"backend=lightning parallel.devices=2 {FSDP}",
        "backend=mlx parallel.devices=2",
        "backend=jax parallel.devices=4",
        f"backend=jax parallel.devices=4 {FSDP} checkpoint.save_async=true",
        f"backend=jax parallel.devices=2 {FSDP} checkpoint.format=orbax",
    ],
)
def test_under_slurms_variables_a_signal_to_one_saves_and_the_run_goes_on_exactly(runs, case):
    settings = *HELD_OUT, *ENDLESS, "model.dropout=0.1", *case.split()

    def srun(name, *more, code=0):
        with ExitStack() as stack:
            command, log = command_of(runs, name, *settings, *more), runs.folder / "log"
            tasks = [
                stack.enter_context(running(command, log, env=one, cwd=ROOT))
                for one in as_slurm_would(runs.folder, 2)
            ]
            if code:
                wait_for_a_save(runs, name, tasks[0])
                tasks[1].send_signal(signal.SIGTERM)
            assert [task.wait(DEADLINE) for task in tasks] == [code] * 2, log.read_text()

    srun("run", code=143)
    end = runs.saved("run")[-1] + 3
    for name in ("run", "whole"):
        srun(name, f"--stop-at={end}")
    assert runs.rows("run") == runs.rows("whole")
    np.testing.assert_equal(*(load_weights(runs.folder / name) for name in ("run", "whole")))


def test_a_killed_launcher_leaves_no_process_and_no_lock(runs):
    settings = "backend=mlx", "parallel.devices=2", *ENDLESS
    with running(command_of(runs, "run", *settings), runs.folder / "log") as process:
        wait_for_a_save(runs, "run", process)
        with running(command_of(runs, "run", *settings), runs.folder / "second") as second:
            assert second.wait(DEADLINE) == 2
        assert "Another process is training" in (runs.folder / "second").read_text()
        ranks = children_of(process)
        os.kill(process.pid, signal.SIGKILL)
        wait_for(lambda: all(map(has_ended, ranks)))
    finish(runs, "run", *settings, f"--stop-at={runs.saved('run')[-1] + 1}")


AS_ON_TPUS = """\
import jax
from unified_trainer.cli import main
start = jax.distributed.initialize
jax.distributed.initialize = lambda address, count, rank, **more: start(address, count, 1 - rank, **more)
main()
"""


def test_jax_may_number_the_processes_otherwise_than_their_launcher(runs):
    runs.train("whole", "backend=jax", stop_at=4)
    runs.train("run", "backend=jax", stop_at=2)
    arguments = runs.arguments(
        "run", "backend=jax", "parallel.devices=2", "parallel.strategy=fsdp", "--stop-at=3"
    )
    command, log = [sys.executable, "-c", AS_ON_TPUS, "train", *arguments], runs.folder / "log"
    first, second = as_slurm_would(runs.folder, 2)
    with running(command, log, env=first) as one, running(command, log, env=second) as other:
        assert (one.wait(DEADLINE), other.wait(DEADLINE)) == (0, 0), log.read_text()
    runs.train("run", "backend=jax", stop_at=4)
    assert_alike(runs, "run", "whole")


def exit_codes(runs, *settings, **first):
    """Of two tasks of `srun`. `first` has options for rank 0's process."""
    with ExitStack() as stack:
        command, log = command_of(runs, "run", "parallel.devices=2", *settings), runs.folder / "log"
        tasks = [
            stack.enter_context(running(command, log, env=one, cwd=ROOT, **options))
            for one, options in zip(as_slurm_would(runs.folder, 2), (first, {}), strict=True)
        ]
        return [task.wait(90) for task in tasks]


@pytest.mark.parametrize("backend_name", ["torch", "jax"])
def test_a_folder_that_rank_0_refuses_ends_all_without_a_traceback(runs, backend_name):
    with RunFolder(runs.folder / "run").lock():
        assert exit_codes(runs, f"backend={backend_name}") == [2, 2]
    log = (runs.folder / "log").read_text()
    assert "Another process is training" in log and "Traceback" not in log


def test_a_jax_process_that_fails_alone_ends_the_other(runs):
    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    assert all(exit_codes(runs, "backend=jax", *ENDLESS, preexec_fn=fill_the_disk))
    assert "Could not save" in (runs.folder / "log").read_text()


def test_a_data_function_may_use_jax(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    finish(
        OwnRuns(tmp_path, None, "jax"), "run", "model.custom.data=own_code:rows_of_jax", "parallel.devices=2"
    )


def test_the_processes_import_what_their_caller_does(tmp_path, monkeypatch):
    """`own_code` is on `sys.path` alone, and the working folder has a module that would hide another."""
    (tmp_path / "numpy.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)
    assert OwnRuns(tmp_path, None, "torch").train("run", "parallel.devices=2").finished


def test_ctrl_c_in_a_terminal_saves(runs):
    command = command_of(runs, "run", "backend=torch", "parallel.devices=2", *ENDLESS)
    with running(command, log := runs.folder / "log") as process:
        wait_for_a_save(runs, "run", process)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(DEADLINE) == 130, log.read_text()
    assert runs.saved("run")[-1] == runs.column("run", "step")[-1] and "Traceback" not in log.read_text()

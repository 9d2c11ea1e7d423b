"""The estimate, and the refusal of what cannot fit. Only the answer about the device is replaced."""

import json
import re
from dataclasses import replace

import pytest

from support import write_text
from unified_trainer import InputError
from unified_trainer.config.changes import check_resume
from unified_trainer.engine.device import DeviceInfo
from unified_trainer.jobs.memory.check import MemoryCheck
from unified_trainer.jobs.memory.sizes import ModelSizes
from unified_trainer.jobs.train.dry_run import dry_run
from unified_trainer.plugins.backends import find_backend

GIB = 2**30
LARGE = ("model={layers: 8, width: 1024, heads: 8}", "data.seq_len=4096", "training.batch_size=16")
"""100 million parameters, so 1.5 GiB with gradients and AdamW. A row keeps about 2 GiB in fp32."""


@pytest.fixture
def move_to(backend, monkeypatch):
    return lambda device: monkeypatch.setattr(find_backend(backend).load(), "device_info", lambda: device)


@pytest.fixture
def large(runs):
    return *LARGE, f"data.train={write_text(runs.folder / 'long.txt', 2**17)}"


def check_of(runs, device, *settings, **options):
    config = runs.config("run", *settings)
    return MemoryCheck(
        config, ModelSizes.of(config.model, None), find_backend(runs.backend), device, **options
    )


def estimate_of(runs, *settings):
    check = check_of(runs, DeviceInfo("cuda", 80 * GIB, has_bf16=True), *settings)
    return check.estimator(check.config).estimate()


def test_the_state_is_what_a_checkpoint_holds(runs):
    settings = "optimizer.name=muon", "training.ema_decay=0.9"
    runs.train("run", *settings, stop_at=1)
    estimate = estimate_of(runs, *settings)
    assert estimate.weights + estimate.optimizer == sum(x.nbytes for x in runs.tensors("run", 1).values())


def test_the_state_divides_by_a_group_and_the_rows_by_all_devices(runs):
    alone = estimate_of(runs, *LARGE, "training.batch_size=2")
    grouped = estimate_of(runs, *LARGE, "parallel={devices: 8, strategy: fsdp, shard_size: 4}")
    assert (4 * grouped.weights, 4 * grouped.optimizer) == (alone.weights, alone.optimizer)
    assert grouped.activations == alone.activations


@pytest.mark.parametrize("kind", ["cuda", "tpu", "metal"])
def test_a_run_that_cannot_fit_is_told_what_would(runs, move_to, large, kind):
    move_to(DeviceInfo(kind, 12 * GIB, has_bf16=True))
    with pytest.raises(InputError, match=rf"cannot fit in memory.*\({kind}\) has 12.0 GiB") as refusal:
        runs.train("run", *large)
    assert not runs.saved("run")
    [overrides] = re.findall("It would fit with `(.*?)`", str(refusal.value))
    assert re.fullmatch(r"training.micro_batch_size=\d", overrides)
    assert "cannot fit in memory" in dry_run(runs.config("run", *large))
    assert "The run" not in dry_run(runs.config("run", *large, overrides))


def test_a_run_near_the_limit_is_only_warned(runs):
    size = estimate_of(runs, *LARGE).total
    verdicts = [
        check_of(runs, DeviceInfo("cuda", int(size * factor)), *LARGE).verdict(4096, 4096)
        for factor in (0.7, 0.85, 1.2, 1.4)
    ]
    assert [verdict and verdict.is_too_large for verdict in verdicts] == [True, False, False, None]


def test_a_continued_run_is_offered_only_what_it_may_change(runs):
    offers = set()
    for tenths in range(20, 80, 4):
        device = DeviceInfo("cuda", tenths * GIB // 10, has_bf16=True)
        new, continued = (check_of(runs, device, *LARGE, is_new=is_new) for is_new in (True, False))
        overrides = continued.fitting_overrides()
        check_resume(continued.config, runs.config("run", *LARGE, *overrides or ()))
        offers.add(("seq_len" in " ".join(new.fitting_overrides() or ()), overrides is not None))
    assert offers >= {(True, False), (False, True)}


def test_the_processes_of_one_machine_add_up(runs):
    crowd = 2**14  # Their state alone takes 19 TiB.
    settings = *LARGE, "data.seq_len=16", f"parallel.devices={crowd}"
    assert check_of(runs, DeviceInfo(), *settings, machine_devices=crowd).verdict(16, 16).is_too_large
    verdict = check_of(runs, DeviceInfo(), *settings, machine_devices=1).verdict(16, 16)
    assert not (verdict and verdict.is_too_large)


def test_the_host_needs_room_for_one_save_however_many_gpus_it_has(runs):
    settings = *LARGE, "data.seq_len=16", "parallel.devices=32"  # 32 saves would take 36 GiB.
    check = check_of(runs, DeviceInfo("cuda", 80 * GIB), *settings, "checkpoint.save_async=true")
    hosts = (replace(check, machine_devices=count, local_devices=count) for count in (1, 32))
    one, all_32 = (list(host._demands(check.config))[1].expected for host in hosts)
    assert all_32 == pytest.approx(one, rel=0.05)


def test_short_rows_are_not_locked_out_by_a_long_limit(runs, move_to, backend):
    (file := runs.folder / "short.jsonl").write_text((json.dumps({"text": "A short one."}) + "\n") * 20)
    move_to(DeviceInfo("cuda", 12 * GIB, has_bf16=True))
    text = dry_run(runs.config("run", *LARGE, f"data.train={file}", "data.packing=false"))
    assert ("cannot fit" if backend == "jax" else "may run out of memory") in text  # JAX computes padding.


RECURRENT = "model={type: rwkv7, layers: 12, width: 768, heads: 12}", "training.batch_size=1"


def test_long_rows_of_rwkv7_add_only_their_states(runs, move_to):
    short, long = (estimate_of(runs, *RECURRENT, f"data.seq_len={length}") for length in (4096, 65536))
    states = 16 * 12 * 4 * 768 * (64 + 2)
    assert states < long.activations - short.activations < 1.5 * states
    whole = estimate_of(runs, *RECURRENT, "data.seq_len=65536", "training.chunk_length=null")
    assert whole.activations == pytest.approx(16 * short.activations)

    move_to(DeviceInfo("cuda", 16 * GIB))
    settings = *RECURRENT, "data.seq_len=65536", f"data.train={write_text(runs.folder / 'long.txt', 2**17)}"
    assert "1 x 4,096 tokens at a time, in rows of 16 chunks" in dry_run(runs.config("run", *settings))
    refused = dry_run(runs.config("run", *settings, "training.chunk_length=null"))
    assert re.search(r"cannot fit .* It would fit with `training.chunk_length=\d+`", refused)

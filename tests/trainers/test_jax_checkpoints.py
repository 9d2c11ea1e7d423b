"""What the JAX `Trainer` saves and resumes, and its runs over several devices."""

import json
import os
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import grain
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

from jax_runs import build, linear, logged, noisy_model, squared_error, trained, untimed, values, w
from kits import batches, shuffled_batches
from support import FIXTURES, run_python, snapshot
from unified_trainer import InputError, Interrupted, RunError, load_weights
from unified_trainer_jax import DatasetConfig, Trainer, TrainingConfig, load_into

approx = pytest.approx
NOISY = {
    "log_interval": 2,
    "eval_strategy": "epoch",
    "ema_decay": 0.9,
    "loss_scale": "dynamic",
    "learning_rate": 0.05,
}
RESUME = f"""
import json, sys
from jax_runs import *
from kits import shuffled_batches

data = shuffled_batches().take(2), shuffled_batches()
trainer = build(noisy_model(9), squared_error, data[1], validation_dataloader=data[0], max_steps=6, **{NOISY})
results = []
for checkpoint in sys.argv[1:]:
    trainer.train(checkpoint)
    results.append([values(trainer.model), values(trainer.ema), untimed(trainer)])
print(json.dumps(results))
"""


def saved(trainer):
    return [int(path.rpartition("-")[2]) for path in trainer.saved_checkpoints]


def test_three_steps_and_three_in_a_new_process_equal_six(tmp_path, with_helpers):
    def run(name, **settings):
        settings |= {"validation_dataloader": shuffled_batches().take(2), "output_dir": tmp_path / name}
        (trainer := build(noisy_model(), squared_error, shuffled_batches(), **NOISY, **settings)).train()
        return trainer

    whole = run("whole", max_steps=6, save_steps=1, save_async=True)
    run("half", max_steps=3, save_at_end=True, checkpoint_format="safetensors")
    # Step 3 of the whole run still has its pass's evaluation ahead, and step 4 lies within a pass.
    done = run_python(
        "-c", RESUME, "half", "whole/checkpoint-3", "whole/checkpoint-4", cwd=tmp_path, env=with_helpers
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [[values(whole.model), values(whole.ema), untimed(whole)]] * 3
    assert values(load_into(noisy_model(1), tmp_path / "whole", ema=True)) == values(whole.ema)


def test_orbax_itself_reads_the_weights_under_torchs_names(tmp_path):
    trainer = build(
        noisy_model(), squared_error, shuffled_batches().take(1), output_dir=tmp_path, save_at_end=True
    )
    trainer.train()
    kernel = ocp.StandardCheckpointer().restore(tmp_path / "checkpoint-1/orbax/weights")["0.weight"]
    assert (
        kernel.tolist()
        == trainer.model.layers[0].kernel[...].T.tolist()
        == load_weights(tmp_path)["0.weight"].tolist()
    )


@pytest.mark.parametrize("save_async", [False, True])
def test_the_best_and_the_newest_stay_and_the_best_comes_back(tmp_path, save_async):
    (tmp_path / "checkpoint-0").mkdir()
    (tmp_path / "checkpoint-7").symlink_to(FIXTURES / "jax-trainer-v1" / "checkpoint-1")
    seen = []

    def on_save(trainer, checkpoint_path):
        seen.append((load_weights(checkpoint_path)["w"].item(), threading.current_thread()))

    trainer = trained(
        *(1, 1, 1),
        **{
            "output_dir": tmp_path,
            "save_steps": 1,
            "save_total_limit": 1,
            "save_async": save_async,
            "ema_decay": 0.5,
        },
        **{"validation_dataloader": batches(-1), "eval_strategy": "steps", "eval_steps": 1},
        load_best_model_at_end=True,
        callbacks=SimpleNamespace(on_save=on_save),
    )
    assert (saved(trainer), trainer.best_model_checkpoint) == ([1, 3], str(tmp_path / "checkpoint-1"))
    assert (w(trainer), trainer.ema["w"], trainer.global_step) == (approx(0.9), approx(0.95), 3)
    assert seen == [(approx(value), threading.current_thread()) for value in (0.9, 0.8, 0.7)]
    assert load_weights(tmp_path / "checkpoint-3")["w"] == approx(0.7)
    assert {"checkpoint-0", "checkpoint-7"} < {path.name for path in tmp_path.iterdir()}


def test_a_background_save_ends_even_if_the_run_fails(tmp_path):
    with pytest.raises(ZeroDivisionError):
        trained(data=(batches(1 / n)[0] for n in (1, 0)), output_dir=tmp_path, save_steps=1, save_async=True)
    assert load_weights(tmp_path)["w"] == approx(0.9)


def test_a_signal_saves_first_and_a_folder_alone_saves_nothing(tmp_path):
    trained(1, output_dir=tmp_path)
    assert not list(tmp_path.iterdir())
    stop = SimpleNamespace(on_step_end=lambda trainer, logs: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(Interrupted):
        trained(1, 1, output_dir=tmp_path, save_steps=50, callbacks=stop)
    (trainer := linear(1, 1, output_dir=tmp_path)).train("latest")
    assert (saved(trainer), logged(trainer, "loss")) == ([1], approx([1, 0.9]))


def test_a_users_own_log_is_never_replaced(tmp_path):
    (tmp_path / "metrics.jsonl").write_text(mine := '{"step": 1, "score": 3}\n')
    with pytest.raises(InputError, match="which a run would replace"):
        trained(1, output_dir=tmp_path, save_steps=1)
    assert (tmp_path / "metrics.jsonl").read_text() == mine


def test_going_on_from_an_older_step_sets_the_later_ones_aside(tmp_path):
    settings = {"output_dir": tmp_path, "save_steps": 1, "checkpoint_format": "safetensors"}
    trained(1, 1, 1, **settings)
    with pytest.raises(FileExistsError, match="checkpoint-3"):
        trained(1, **settings)
    before = snapshot(tmp_path / "checkpoint-2"), (tmp_path / "metrics.jsonl").read_text()
    linear(1, max_steps=1, save_total_limit=1, **settings).train(tmp_path / "checkpoint-1")
    with pytest.raises(FileExistsError, match="not among them"):
        linear(1, **settings).train(FIXTURES / "jax-trainer-v1")
    assert (snapshot(tmp_path / "checkpoint-2"), (tmp_path / "metrics.jsonl").read_text()) == before
    (trainer := linear(1, 5, **settings)).train(tmp_path / "checkpoint-1")
    assert (saved(trainer), load_weights(tmp_path)["w"]) == ([1, 2], approx(0.4))
    assert load_weights(tmp_path / "checkpoint-3.superseded")["w"] == approx(0.7)


def test_what_cannot_be_resumed_is_named(tmp_path):
    settings = {"save_at_end": True, "checkpoint_format": "safetensors"}
    trained(1, output_dir=tmp_path / "whole", **settings)
    trained(1, output_dir=tmp_path / "weights", save_optimizer_state=False, **settings)
    shutil.copytree(tmp_path / "whole", tmp_path / "newer")
    (tmp_path / "newer/checkpoint-1/manifest.json").write_text('{"format_version": 3}')
    for run, changes, error, message in [
        ("none", {}, FileNotFoundError, "no checkpoint"),
        ("weights", {}, FileNotFoundError, "no optimizer state"),
        ("newer", {}, ValueError, "format version 3"),
        ("whole", {"gradient_accumulation_steps": 2}, ValueError, "`gradient_accumulation_steps` 1"),
        ("whole", {"model": {"v": 1.0}}, ValueError, "lacks `v`.*has `w`"),
        ("whole", {"model": {"w": jnp.ones((), jnp.bfloat16)}}, ValueError, "`w` is float32, not bfloat16"),
        ("whole", {"optimizer": optax.adam(0.1)}, ValueError, "lacks `0.count`"),
    ]:
        trainer = linear(1, output_dir=tmp_path / run, **changes)
        with pytest.raises(error, match=message):
            trainer.train("latest")
        assert [float(value) for value in trainer.model.values()] == [1]


def test_a_frozen_checkpoint_resumes_and_a_missing_ema_starts_from_its_weights():
    """It has had one step of x = 1 with momentum 0.9, so the next takes 0.19."""
    trainer = linear(1, 1, optimizer=optax.sgd(0.1, 0.9), ema_decay=0.5)
    trainer.train(FIXTURES / "jax-trainer-v1")
    assert [*logged(trainer, "loss"), w(trainer), trainer.ema["w"]] == approx([1, 0.9, 0.71, 0.805])


@pytest.mark.parametrize("kind", ["dataset", "loader"])
def test_grain_resumes_from_its_state_without_reading_a_row_again(tmp_path, kind):
    read = []

    class Rows:
        def __len__(self):
            return 6

        def __getitem__(self, row):
            return read.append(row) or np.float32([row])

        def __repr__(self):
            return "Rows()"

    def run(*checkpoint, data=None, **settings):
        no_threads = grain.ReadOptions(0, 0)
        if data is None and kind == "dataset":
            data = grain.MapDataset.source(Rows()).shuffle(seed=3).to_iter_dataset(no_threads)
        elif data is None:
            sampler = grain.samplers.IndexSampler(6, shuffle=True, num_epochs=1, seed=3)
            data = grain.DataLoader(data_source=Rows(), sampler=sampler, read_options=no_threads)
        read.clear()
        (trainer := linear(data=data, checkpoint_format="safetensors", **settings)).train(*checkpoint)
        return logged(trainer, "loss"), list(read)

    losses, order = run(max_steps=8, output_dir=tmp_path, save_steps=4)
    assert run(tmp_path / "checkpoint-4", max_steps=8) == (losses, order[4:])
    with pytest.raises(TypeError, match="no `set_state`"):
        run(tmp_path / "checkpoint-4", data=batches(*range(6)))


SHARDED = """
import json, signal, sys, jax
rank, address = int(sys.argv[1]), sys.argv[2]
jax.config.update("jax_num_cpu_devices", 1 if address else 2)
if address:
    local = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
    jax.distributed.initialize(address, 2, rank, **local)
import numpy as np, optax, pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
from jax_runs import *
from unified_trainer import Interrupted

mesh = Mesh(np.array(jax.devices()), ("data",))
rows = np.arange(24, dtype=np.float32).reshape(3, 4, 2) / 24
rows = rows[:, 2 * rank : 2 * rank + 2] if address else rows

def run(*checkpoint, mesh=mesh, spec=P("data"), data=rows, **settings):
    model = {"w": jax.device_put(np.ones(2, np.float32), mesh and NamedSharding(mesh, spec))}
    settings = {"batch_sharding": mesh and NamedSharding(mesh, P("data")), "max_steps": 4} | settings
    trainer = linear(
        model=model, data=list(data), validation_dataloader=list(data), optimizer=optax.adam(0.1), **settings,
        compute_metrics=lambda model, x: {"x": x}, finalize_metrics=lambda rows: {"count": len(rows["x"])},
    )
    trainer.train(*checkpoint)
    assert not mesh or model["w"].sharding.spec == spec
    return logged(trainer, "loss") + list(trainer.evaluate().values())

whole = run(output_dir="two" if address else "one", save_steps=2, save_async=True)
assert run("two/checkpoint-2" if address else "one/checkpoint-2", spec=P())[:4] == pytest.approx(whole[:4])
if not address:
    assert run(mesh=None) == pytest.approx(whole) == run(mesh=jax.make_mesh((2,), ("data",)), spec=P())
    assert run(batch_sharding=None) == pytest.approx(whole)
    other = NamedSharding(Mesh(np.array(jax.devices()), ("other",)), P())
    for changes, message in [
        ({"batch_sharding": other}, "Use one mesh"),
        ({"batch_sharding": other, "mesh": None}, "lie on no mesh"),
        ({"batch_sharding": {"x": NamedSharding(mesh, P())}}, "a tree like the batch"),
        ({"data": rows[:, :3]}, r"train batch 0.*shape .3, 2. evenly"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(**changes)
else:
    class Signaller:
        def on_step_end(self, trainer, logs):
            if rank == 1 and logs["step"] == 1:
                signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Interrupted) as stop:
        run(output_dir="stopped", save_steps=99, callbacks=Signaller())
    assert (stop.value.code, stop.value.step) == (143, 2)
    assert run("stopped/checkpoint-2")[:4] == whole[:4]
print("result", json.dumps(whole))
"""


@pytest.mark.slow
def test_two_devices_and_two_processes_give_the_numbers_of_one_and_stop_together(tmp_path, with_helpers):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def run(arguments):
        done = run_python("-c", SHARDED, *arguments, cwd=tmp_path, env=with_helpers)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.rpartition("result")[2])

    alone = run((0, ""))
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(run, [(0, address), (1, address)])) == [approx(alone)] * 2
    assert alone[-1] == 12
    with pytest.raises(ValueError, match="`process_count` 2"):
        linear(1).train(Path(tmp_path, "two"))


@pytest.mark.parametrize("skips", [True, False])
def test_a_run_that_has_died_keeps_its_last_sound_checkpoint_and_a_users_files(tmp_path, skips):
    settings = {"output_dir": tmp_path, "save_steps": 2, "save_total_limit": 1, "skip_non_finite": skips}
    trained(*[1] * 60, max_steps=2, **settings)
    (tmp_path / "checkpoint-2" / "notes.txt").write_text("precious")
    trainer = linear(*[1] * 5, *[np.nan] * 55, max_steps=60, **settings)
    with pytest.raises(RunError, match="has died by step 2"):
        trainer.train("latest")
    kept = sorted(path.parent.name for path in tmp_path.glob("checkpoint-*/manifest.json"))
    assert kept == ["checkpoint-4", "checkpoint-6.diverged"]
    assert [path.name for path in (tmp_path / "checkpoint-2").iterdir()] == ["notes.txt"]


def test_a_resumed_run_keeps_the_direction_of_its_best(tmp_path):
    """Before `mse` was known to fall, it rose by default."""

    def run(*checkpoint, **settings):
        trainer = linear(
            1, loss=lambda model, x: (model["w"] * x.sum(), {"mse": model["w"]}), **common, **settings
        )
        trainer.train(*checkpoint)
        return trainer.best_metric

    common = {"validation_dataloader": batches(1), "eval_strategy": "epoch", "metric_for_best_model": "mse"}
    common |= {"output_dir": tmp_path, "save_at_end": True}
    assert run(max_steps=2, greater_is_better=True) == run("latest", max_steps=4) == approx(0.9)


def test_a_grain_stream_goes_on_after_a_limit_and_a_resume(tmp_path):
    def run(*checkpoint, **settings):
        stream = grain.MapDataset.source(batches(1, 2, 3, 4, 5)).repeat().to_iter_dataset()
        config = TrainingConfig(
            optimizer=optax.sgd(0.0), log_interval=1, output_dir=tmp_path, save_at_end=True, **settings
        )
        trainer = Trainer(
            {"w": np.float32(1)},
            config,
            DatasetConfig(stream),
            loss_fn=lambda model, x: model["w"] * x.sum(),
            limit=2,
        )
        trainer.train(*checkpoint)
        return logged(trainer, "loss")

    run(max_steps=3)
    assert run("latest", max_steps=7) == [1, 2, 3, 4, 5, 1, 2]

"""RWKV-7's long rows in chunks, with each setting and objective, and on several devices."""

import runpy

import numpy as np
import pytest
from numpy.testing import assert_allclose

from long_rows import (
    CHUNK,
    MODEL,
    OBJECTIVES,
    PACKED,
    PAIRS,
    SHORT,
    SIZES,
    assert_same_loss,
    assert_same_step,
    documents,
    engine_for,
    replies,
    step_on,
    weights_of,
)
from ranks import HELD_OUT, assert_alike, finish
from support import MODELS, language_engine, random_batch
from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.distributed.world import launched_rank
from unified_trainer.engine.protocol import NO_TARGET, WEIGHTS
from unified_trainer.models.families import RWKV7Config
from unified_trainer.plugins.backends import find_backend

pytestmark = pytest.mark.slow

SETTINGS = {
    "checkpointing": ({"activation_checkpointing": True, "loss_scale": 128}, 1e-4),
    "compiled": ({"jit_compile": True}, 1e-4),
    "bf16": ({"precision": "bf16"}, 5e-2),
}
"""Each with its tolerance, which is a few roundings of its precision."""
TEACHER = RWKV7Config(**SIZES | {"layers": 1})
ADAPTERS = {
    "lora": {"lora": {"rank": 2}},
    "state": {"state_tuning": True, "width": 64},
    "state without kernels": {"state_tuning": True, "head_size": 8},
}
"""No kernel takes heads of 8, so they go through the plain formulas, as on a GPU."""


@pytest.fixture
def engines(backend):
    """Lightning's engine is torch's, and only a whole run drives it otherwise."""
    if backend == "lightning":
        pytest.skip("the same engine as torch's")
    return lambda *arguments, **settings: [
        engine_for(backend, length, *arguments, **settings) for length in (CHUNK, None)
    ]


@pytest.mark.parametrize("name", SETTINGS)
def test_chunks_change_only_the_rounding_under_a_setting(engines, name):
    settings, tolerance = SETTINGS[name]
    chunked, whole = engines(**settings)
    assert_same_step(step_on(chunked, [PACKED]), step_on(whole, [PACKED]), tolerance)


@pytest.mark.parametrize("name", ADAPTERS)
def test_chunks_change_only_the_rounding_of_an_adapter(engines, name):
    chunked, whole = engines(RWKV7Config(**SIZES | ADAPTERS[name], pretrained="base"))
    assert_same_step(step_on(chunked, [PACKED]), step_on(whole, [PACKED]))


@pytest.mark.parametrize(("length", "limit"), [(17, 16), (3, 1), (23, 5), (50, 40)])
def test_any_length_of_a_row_and_of_a_chunk(backend, length, limit):
    batch = random_batch(2, length)
    chunked, whole = engine_for(backend, limit), engine_for(backend, None)
    assert_same_step(step_on(chunked, [batch]), step_on(whole, [batch]))


def test_a_batch_without_targets_adds_nothing(engines):
    chunked, _ = engines()
    empty = PACKED | {"labels": np.full_like(PACKED["labels"], NO_TARGET)}
    assert_same_step(step_on(chunked, [PACKED, empty]), step_on(chunked, [PACKED]), 1e-6)
    assert [*map(float, chunked.evaluate(empty)[:2])] == [0, 0]


@pytest.mark.parametrize("name", OBJECTIVES)
def test_chunks_change_only_the_rounding_of_an_objective(backend, engines, name):
    objective, batch, weight = OBJECTIVES[name]
    chunked, whole = engines()
    for engine in (chunked, whole):
        engine.use_objective(
            objective, language_engine(backend, MODELS["llama"]) if name == "distill" else None
        )
    assert_same_step(step_on(chunked, [batch], weight), step_on(whole, [batch], weight))
    assert_same_loss(chunked.evaluate(batch), whole.evaluate(batch), 1e-4)
    assert_allclose(chunked.token_values(batch), whole.token_values(batch), atol=1e-4)


def test_a_recurrent_teacher_takes_chunks_of_its_own(backend, engines):
    objective, batch, _ = OBJECTIVES["distill"]
    chunked, whole = engines()
    for engine, length in ((chunked, 32), (whole, None)):
        engine.use_objective(objective, engine_for(backend, length, TEACHER))
    assert_same_step(step_on(chunked, [batch]), step_on(whole, [batch]))


@pytest.mark.parametrize("settings", [{}, {"activation_checkpointing": True}, {"jit_compile": True}], ids=str)
def test_with_dropout_the_gradient_is_the_slope_of_the_loss(engines, settings):
    """Only the last chunk has targets, so a chunk that drew other masks for its state would show."""
    engine, _ = engines(RWKV7Config(**SIZES, dropout=0.3), **settings)
    batch, name, size = documents([(36, 32)], width=48), "blocks.1.att.value.weight", 0.02
    gradient, weight = step_on(engine, [batch])[1][name], weights_of(engine)[name]
    slope, losses = np.linalg.norm(gradient), []
    for sign in (1, -1):
        engine.write(WEIGHTS, name, weight + sign * size * gradient / slope)
        losses.append(float(step_on(engine, [batch])[0].loss))
    assert (losses[0] - losses[1]) / (2 * size) == pytest.approx(slope, rel=2e-3)
    assert abs(float(engine.evaluate(batch).mean) - np.mean(losses)) > 0.01


def compare_with_one_device(backend, assignment):
    """In `SHORT` the devices' rows end in different chunks."""
    rows = slice(assignment.first, assignment.first + assignment.local)
    own = [
        {name: x[rows] for name, x in batch.items()} for batch in (PACKED, SHORT, OBJECTIVES["distill"][1])
    ]
    chunked = engine_for(backend, CHUNK, MODEL, assignment, activation_checkpointing=assignment.sharded)
    whole = engine_for(backend, None)
    assert_same_step(step_on(chunked, own[:2], 98), step_on(whole, [PACKED, SHORT]))
    assert_same_loss(chunked.evaluate(own[1]), whole.evaluate(SHORT))
    for name, rows in (("dpo", replies(PAIRS, assignment)), ("distill", own[2])):
        objective, batch, weight = OBJECTIVES[name]
        for engine in (chunked, whole):
            engine.use_objective(
                objective, engine_for(backend, CHUNK, TEACHER) if name == "distill" else None
            )
        assert_same_step(step_on(chunked, [rows], weight or 77), step_on(whole, [batch], weight))
        assert_same_loss(chunked.evaluate(rows), whole.evaluate(batch), 1e-4)


@pytest.mark.parametrize("shard_size", [1, 2])
def test_two_devices_take_chunks_as_one_takes_whole_rows(backend, shard_size):
    """A rank cannot import a file of tests, so it runs this one as a script."""
    arguments = __file__, {"CASE": (backend, shard_size)}, "__main__"
    if backend == "torch":
        from forks import on_ranks

        on_ranks(2, runpy.run_path, *arguments)
    elif backend == "jax":
        from jax_steps import on_two_devices

        done = on_two_devices(f"import runpy; runpy.run_path(*{arguments})")
        assert done.returncode == 0, done.stderr
    else:
        pytest.skip("only a whole run starts its ranks")


def test_a_run_goes_on_with_other_chunks_and_devices(runs):
    settings = [
        f"model={dict(SIZES, type='rwkv7', heads=1)}",
        "data.seq_len=40",
        *HELD_OUT,
        "training.max_steps=8",
    ]
    settings += ["training.batch_size=5", "training.micro_batch_size=2"]
    if runs.backend == "mlx":
        settings.append("training.jit_compile=false")  # It would spend a minute in a C++ compiler.
    runs.train("whole", *settings, "training.chunk_length=null")
    runs.train("run", *settings, "training.chunk_length=32", stop_at=3)
    two = *settings, "parallel.devices=2", "training.chunk_length=16"
    finish(runs, "run", *two, "--stop-at=5")
    finish(runs, "run", *two, *["parallel.strategy=fsdp"] * (runs.backend != "mlx"))
    assert_alike(runs, "run", "whole")


if __name__ == "__main__":
    name, shard_size = globals()["CASE"]
    if name == "jax":
        compare_with_one_device(name, DeviceAssignment(2, 0, 2, shard_size))
    else:
        devices = DeviceAssignment(2, launched_rank().rank, shard_size=shard_size)
        world = find_backend(name).load().init_distributed(launched_rank(), devices)
        compare_with_one_device(name, devices)
        world.shutdown()

"""The C++ kernels under MLX, and where the chunked form takes their place."""

import logging
from dataclasses import replace

import pytest

pytest.importorskip("unified_trainer_mlx.backend")

import mlx.core as mx
from numpy.testing import assert_allclose

from golden import BATCH, EXPECTED, WEIGHTS_FILE, assert_gradients
from kernel_paths import needs_compiler
from long_rows import OBJECTIVES, SIZES, documents, engine_for
from support import inference_recipe, language_engine, random_batch
from unified_trainer import InputError
from unified_trainer.engine.protocol import WEIGHTS
from unified_trainer.jobs.model_loading import load_engine
from unified_trainer.kernels.wkv7 import PATH_ENV, log_once
from unified_trainer.model_io.loading import open_model
from unified_trainer.models import RWKV7Config
from unified_trainer_mlx.kernels.eager import MlxKernels

pytestmark = pytest.mark.skipif(mx.default_device() != mx.cpu, reason="needs a machine without Metal")

MODEL = RWKV7Config(layers=2, width=64, head_size=32)


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that run from now on."""
    names, launch = set(), MlxKernels.launch
    monkeypatch.setattr(
        MlxKernels, "launch", lambda self, name, *rest: (names.add(name), launch(self, name, *rest))[1]
    )
    log_once.cache_clear()
    return names


def engine_with(**settings):
    return language_engine("mlx", MODEL, replace(inference_recipe(MODEL), **settings))


def test_the_chunked_form_gives_the_official_gradients(monkeypatch, launched):
    """It is what Metal runs. The contract's tests take the C++ kernels."""
    monkeypatch.setenv(PATH_ENV, "chunked")
    engine = load_engine(open_model(WEIGHTS_FILE), "mlx", ema=False)
    assert_allclose(engine.outputs(BATCH)["logits"], EXPECTED["logits"][:, :-1], rtol=0, atol=1e-4)
    assert_gradients(engine.gradients(BATCH), EXPECTED)
    assert not launched


@needs_compiler
def test_by_default_a_cpu_runs_the_fused_kernels(launched):
    engine = engine_with(jit_compile="auto")
    launched.clear()  # Of the trial
    assert float(engine.evaluate(random_batch()).mean) > 0
    engine.gradients(random_batch())
    names = ("norm", "mix", "heads", "squared_relu")
    assert launched == {f"{name}_{way}" for name in names for way in ("forward", "backward")}


@pytest.mark.parametrize("field", ["jit_compile", "activation_checkpointing"])
def test_a_setting_that_rules_the_kernels_out_is_named(monkeypatch, caplog, launched, field):
    engine_with(**{field: True}).gradients(random_batch())
    assert not launched
    expected = f"the chunked form; not the C++ kernel, since `training.{field}` is"
    assert [record.levelno for record in caplog.records if expected in record.message] == [logging.WARNING]
    monkeypatch.setenv(PATH_ENV, "cpu")
    with pytest.raises(InputError, match=f"asks for the C.. kernel, but `training.{field}`"):
        engine_with(**{field: True})


@pytest.mark.parametrize(
    ("adapter", "checkpoints"), [({"state_tuning": True}, False), ({"state_tuning": True}, True), ({}, True)]
)
def test_packed_rows_and_pairs_compile(adapter, checkpoints):
    """That is Metal's default. The result stays lazy, since a CPU would take long to build its kernels."""
    model = RWKV7Config(**SIZES | adapter | {"layers": 4}, pretrained="base")
    engine = engine_for("mlx", None, model, jit_compile=True, activation_checkpointing=checkpoints)
    (objective, pairs, _), one = OBJECTIVES["dpo"], mx.array(1.0)
    engine.use_objective(objective)
    for batch in (documents([(40, 0), (30, 2)], width=80), pairs):
        arguments = engine._tensors[WEIGHTS], engine._buffers, engine._on_device(batch), one, one, None
        (gradients, *_), _, _ = engine._differentiate(*arguments)
        assert {name: x.shape for name, x in gradients.items()} == {x.name: x.shape for x in model.trained()}

"""The objectives on JAX, over kinds of layers, settings of a run, and processes."""

import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from jax_steps import engine_for, on_two_devices, temporary_bytes
from objective_cases import alone, assert_same_gradients, replies_to
from packed_models import packed_twins
from support import (
    MODELS,
    ON_CPU,
    ROOT,
    cross_entropy,
    inference_recipe,
    language_engine,
    random_batch,
    run_python,
)
from unified_trainer.config.objective import DistillConfig
from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.engine import targets
from unified_trainer.engine.objective import Objective, TokenValues
from unified_trainer.engine.protocol import NO_TARGET, LossOutput
from unified_trainer.models.families import LlamaConfig
from unified_trainer.objectives.distill import Distillation
from unified_trainer.objectives.replies import ReplyBatcher, Row
from unified_trainer.objectives.tokens import TokenObjective, with_token_weights

pytestmark = pytest.mark.slow

SIZES = {"layers": 1, "width": 32, "heads": 2, "ffn_width": 32, "context_length": 16}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(targets, "_CPU_CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(targets, "_SMALLEST_CHUNK", 16)


class Total(Objective):
    def loss(self, xp, tokens, batch):
        return LossOutput(tokens.value.sum(), 1)


class CrossEntropy(TokenObjective):
    def per_token(self, xp, chunk):
        return TokenValues(-super().per_token(xp, chunk).value)


@pytest.mark.parametrize("scale", [1, 14], ids=["dense", "blocks"])
@pytest.mark.parametrize("name", ["smollm3-unlike", "gemma4-all", "gpt_oss-all", "gpt2"])
def test_replies_that_share_a_prompt_are_as_each_alone(name, scale):
    width = 20 * scale
    engine = language_engine("jax", MODELS[name].model_copy(update={"context_length": width}))
    engine.use_objective(Total())
    rows = [Row(replies_to(10 * scale, 9 * scale, 2, 7 * scale)), Row(replies_to(3, 1, 7 * scale, seed=1))]
    [batch] = ReplyBatcher(2, True).batches(rows)
    assert engine.attention_path(batch) == ("dense" if scale == 1 else "blocks")

    expected, gradients = [], {}
    for reply in (reply for row in rows for reply in row.replies):
        own = alone(reply, width)
        expected.append(-cross_entropy(engine.logits(own["input_ids"]), own["labels"]))
        # An objective that is no mean over tokens leaves out the experts' balance.
        for key, gradient in engine.gradients(with_token_weights(own)).items():
            gradients[key] = gradients.get(key, 0) + gradient
    has_target, values = batch["labels"] != NO_TARGET, engine.token_values(batch)
    np.testing.assert_allclose(values[has_target], np.concatenate(expected), atol=1e-4)
    assert not values[~has_target].any()
    assert_same_gradients(engine.gradients(batch), gradients)
    *_, logits = engine.outputs(batch).values()
    np.testing.assert_allclose(-cross_entropy(logits, batch["labels"]), values[has_target], atol=1e-4)


def check_against_next_token_loss(engine, tolerance):
    engine.use_objective(CrossEntropy())
    batch = random_batch()
    expected = float(engine.evaluate(batch).mean)
    assert float(engine.evaluate(with_token_weights(batch)).mean) == pytest.approx(expected, tolerance)
    assert_same_gradients(engine.gradients(with_token_weights(batch)), engine.gradients(batch), tolerance)
    empty = with_token_weights(batch | {"labels": np.full_like(batch["labels"], NO_TARGET)})
    assert [*map(float, engine.evaluate(empty)[:2])] == [0, 0]
    assert not any(gradient.any() for gradient in engine.gradients(empty).values())


SETTINGS = [
    ({"precision": "bf16"}, 3e-2),
    ({"precision": "fp16"}, 5e-3),
    ({"activation_checkpointing": True}, 1e-4),
    ({"jit_compile": False}, 1e-4),
]
"""With the tolerance of each, which is a few roundings of its precision."""


@pytest.mark.parametrize(("settings", "tolerance"), SETTINGS, ids=str)
@pytest.mark.parametrize("rows", [None, [], [7]], ids=["full", "packed", "packed-rows"])
def test_cross_entropy_as_an_objective_is_the_next_token_loss(rows, settings, tolerance):
    if rows is None:
        model = LlamaConfig(**SIZES)
        engine = language_engine("jax", model, replace(inference_recipe(model), **settings))
    else:
        model = LlamaConfig(**SIZES, pretrained="base", lora={"rank": 2, "train_tokens": rows})
        engine, _ = packed_twins("jax", model, **settings)
    check_against_next_token_loss(engine, tolerance)


def test_a_mean_over_tokens_has_the_cap_and_the_balance_of_experts():
    check_against_next_token_loss(language_engine("jax", MODELS["gemma4-all"]), 1e-4)


@pytest.mark.parametrize("lora", [{}, {"pretrained": "base", "lora": {"rank": 2}}], ids=["full", "lora"])
def test_distillation_needs_far_less_than_the_logits_of_a_batch(lora):
    sizes, batch = SIZES | {"vocab_size": 16384}, with_token_weights(random_batch(64))
    student = engine_for(LlamaConfig(**sizes, **lora))
    student.use_objective(Distillation(DistillConfig(teacher="teacher")), engine_for(LlamaConfig(**sizes)))
    state = student.tensors, student.counters, student.buffers
    step = student._step.trace(*state, student._training_inputs(batch), np.zeros(4, np.uint32))
    assert temporary_bytes(step) < 4 * batch["labels"].size * 16384 / 3


@pytest.mark.parametrize(("shard_size", "name"), [(1, "llama"), (2, "gemma4-all")])
def test_two_devices_distil_as_one(shard_size, name):
    devices = DeviceAssignment(2, 0, 2, shard_size)
    done = on_two_devices(f"from test_jax_objectives import *; compare_with_one_device({devices}, {name!r})")
    assert done.returncode == 0, done.stderr


ON_TWO_DEVICES = """
import numpy as np
from dataclasses import replace
from objective_cases import replies_to
from support import MODELS, inference_recipe, language_engine
from unified_trainer.config.objective import DpoConfig
from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.engine.protocol import Step, StepBatch
from unified_trainer.objectives.preferences import REFERENCE, Dpo
from unified_trainer.objectives.replies import ReplyBatcher, Row

model, results = MODELS[name], []
rows = [Row(replies_to(6, 2 + at, 4, seed=at), of_row={REFERENCE: np.full(2, -20.0)}) for at in range(3)]
for own in DeviceAssignment(), DeviceAssignment(2, 0, 2, shard_size):
    engine = language_engine("jax", model, replace(inference_recipe(model), assignment=own))
    engine.use_objective(Dpo(DpoConfig()))
    batches = list(ReplyBatcher(2 // own.devices, True, own).batches(rows))
    step = engine.step(Step(1, StepBatch(batches, 3), 0.1, [0, 0]))
    results.append([float(step.loss), float(step.grad_norm)])
np.testing.assert_allclose(*results, rtol=1e-4)
"""


@pytest.mark.parametrize(("shard_size", "name"), [(1, "rwkv7"), (2, "qwen3_5_moe-all")])
def test_recurrent_layers_share_prompts_on_two_devices_as_on_one(shard_size, name):
    done = on_two_devices(f"shard_size, name = {shard_size}, {name!r}{ON_TWO_DEVICES}")
    assert done.returncode == 0, done.stderr


RANK = """
import sys
from unified_trainer.distributed.world import RankInfo
from unified_trainer_jax.distributed import init_distributed

rank = RankInfo(int(sys.argv[1]), 2)
devices = rank.assignment(4, one_device_each=False, shard_size=int(sys.argv[2]))
world = init_distributed(rank, devices)
from test_jax_objectives import compare_with_one_device
compare_with_one_device(devices)
world.shutdown()
"""


@pytest.mark.parametrize("shard_size", [1, 4])
def test_two_processes_distil_as_one_device(shard_size):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    path = os.pathsep.join([str(ROOT / "tests" / "engines"), *sys.path])
    env = os.environ | ON_CPU | address | {"PYTHONPATH": path}
    with ThreadPoolExecutor(2) as pool:
        for done in pool.map(lambda rank: run_python("-c", RANK, rank, shard_size, env=env), range(2)):
            assert done.returncode == 0, done.stderr

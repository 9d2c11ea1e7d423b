"""Objectives on MLX in every kind of model and setting, against plain logits and the next-token loss."""

import json
import sys
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("mlx.core")

from objective_cases import alone, assert_same_gradients, log_softmax, replies_to
from packed_models import FORMATS, packed_twins
from ranks import as_slurm_would, running
from support import DEADLINE, MODELS, ROOT, inference_recipe, language_engine, random_batch
from unified_trainer.config.objective import DistillConfig
from unified_trainer.config.schema import TrainingConfig
from unified_trainer.engine import targets
from unified_trainer.engine.objective import TokenValues
from unified_trainer.engine.protocol import NO_TARGET, Step, StepBatch
from unified_trainer.engine.recipe import INFERENCE, Recipe
from unified_trainer.models.families import LlamaConfig
from unified_trainer.objectives.distill import Distillation
from unified_trainer.objectives.replies import ReplyBatcher, Row
from unified_trainer.objectives.tokens import TokenObjective, with_token_weights

pytestmark = pytest.mark.slow

SIZES = {"layers": 2, "width": 32, "heads": 2, "ffn_width": 32, "context_length": 16, "pretrained": "base"}


class CrossEntropy(TokenObjective):
    def per_token(self, xp, chunk):
        return TokenValues(-super().per_token(xp, chunk).value)


class Unbalanced(CrossEntropy):
    is_token_mean = False


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(targets, "_CPU_CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(targets, "_SMALLEST_CHUNK", 24)


def step_on(engine, *batches):
    weight = sum(int((batch["labels"] != NO_TARGET).sum()) for batch in batches)
    result = engine.step(Step(1, StepBatch(batches, weight), 0.0, [0] * len(batches)))
    return float(result.loss), float(result.grad_norm)


@pytest.mark.parametrize("name", ["smollm3-unlike", "gemma4-all", "gpt_oss-all", "gpt2"])
@pytest.mark.parametrize(
    ("lengths", "path"),
    [([(9, 8, 3), (3, 1, 7, 9)], "dense"), ([(150, 300, 140, 3), (4, 380, 200)], "blocks")],
    ids=["dense", "blocks"],
)
def test_replies_to_a_shared_prompt_are_as_each_alone(name, lengths, path):
    model = MODELS[name].model_copy(update={"context_length": 512})
    recipe = replace(inference_recipe(model), jit_compile=True, activation_checkpointing=path == "blocks")
    engine = language_engine("mlx", model, recipe)
    engine.use_objective(Unbalanced())
    rows = [Row(replies_to(*row, seed=seed)) for seed, row in enumerate(lengths)]
    [batch] = ReplyBatcher(2, True).batches(rows)
    assert engine.attention_path(batch) == path and (batch["segment_ids"][:, 0] == targets.SHARED).all()
    assert engine.outputs(batch)["logits"].shape[:2] == batch["labels"].shape

    count, expected = batch["token_weights"].sum(), {}
    for index, values in ReplyBatcher(2, True).token_values(engine, rows):
        for reply, found in zip(rows[index].replies, values, strict=True):
            single = alone(reply, len(reply.tokens))
            has_target = single["labels"] != NO_TARGET
            log_probs = log_softmax(engine.logits(single["input_ids"])[has_target])
            own = log_probs[np.arange(len(found)), single["labels"][has_target]]
            np.testing.assert_allclose(found, -own, atol=1e-4)
            for key, gradient in engine.gradients(with_token_weights(single)).items():
                expected[key] = expected.get(key, 0) + gradient * len(found) / count
    assert_same_gradients(engine.gradients(batch), expected)
    norm = np.sqrt(sum(np.square(gradient).sum() for gradient in expected.values()))
    assert step_on(engine, batch)[1] == pytest.approx(norm, rel=1e-4)


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 5e-3), ("bf16", 3e-2)])
@pytest.mark.parametrize("kind", ["gemma4-all", "packed", "packed-rows"])
def test_cross_entropy_as_an_objective_is_the_next_token_loss(kind, precision, tolerance, jit_compile):
    """Gemma has a cap and experts to balance. The tolerances are a few roundings in each precision."""
    batch = random_batch()
    settings = {"precision": precision, "jit_compile": jit_compile, "activation_checkpointing": jit_compile}
    if model := MODELS.get(kind):
        recipe = Recipe.create(model.trained(), INFERENCE[0], TrainingConfig(**settings))
        engine = language_engine("mlx", model, recipe)
    else:
        lora = {"rank": 2, "train_tokens": [int(batch["labels"][1, 0])] if kind == "packed-rows" else []}
        engine, _ = packed_twins("mlx", LlamaConfig(**SIZES, lora=lora), [FORMATS["4 bits"]], **settings)
    engine.use_objective(CrossEntropy())
    engine.write_counters(engine.read_counters()._replace(loss_scale=128.0 if precision == "fp16" else 1.0))
    weighted = with_token_weights(batch)
    empty = with_token_weights(batch | {"labels": np.full_like(batch["labels"], NO_TARGET)})
    assert_same_gradients(engine.gradients(weighted), engine.gradients(batch), tolerance)
    assert step_on(engine, empty, weighted) == pytest.approx(step_on(engine, batch), rel=tolerance)


@pytest.mark.parametrize("name", ["gemma4-all", "rwkv7", "narrow"])
def test_a_compiled_step_learns_from_any_teacher(name):
    model, batch = MODELS["llama"], with_token_weights(random_batch())
    student = language_engine("mlx", model, replace(inference_recipe(model), jit_compile=True))
    narrow = LlamaConfig(**SIZES, frozen_dtype="bf16", lora={"rank": 1})
    teacher, layouts = language_engine("mlx", MODELS.get(name, narrow)), dict(student.layouts())
    student.use_objective(Distillation(DistillConfig(teacher="teacher")), teacher)
    own, taught = (
        log_softmax(engine.logits(batch["input_ids"])[batch["labels"] != NO_TARGET])
        for engine in (student, teacher)
    )
    kl = (np.exp(taught) * (taught - own)).sum(-1).mean()
    assert step_on(student, batch)[0] == pytest.approx(kl, abs=1e-5)
    assert student.layouts() == layouts


ON_RANKS = """
import json, os, sys
from dataclasses import replace
import numpy as np
from objective_cases import replies_to
from support import MODELS, inference_recipe, language_engine
from unified_trainer.config.objective import DpoConfig
from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.engine.protocol import Step, StepBatch
from unified_trainer.objectives.preferences import REFERENCE, Dpo
from unified_trainer.objectives.replies import ReplyBatcher, Row

model, results = MODELS[sys.argv[1]], []
rows = [Row(replies_to(6, 2 + at, 4, seed=at), of_row={REFERENCE: np.full(2, -20.0)}) for at in range(3)]
for own in DeviceAssignment(), DeviceAssignment(2, int(os.environ["MLX_RANK"])):
    engine = language_engine("mlx", model, replace(inference_recipe(model), jit_compile=True, assignment=own))
    engine.use_objective(Dpo(DpoConfig()))
    batches = list(ReplyBatcher(2 // own.devices, True, own).batches(rows))
    mean, weight, metrics = engine.evaluate(batches[-1])
    step = engine.step(Step(1, StepBatch(batches, 3 / own.devices), 0.1, [0, 0]))
    numbers = mean, weight, metrics["margin"], step.loss, step.grad_norm, step.metrics["margin"]
    results.append([float(number) for number in numbers])
print(json.dumps(results))
"""


@pytest.mark.parametrize("name", ["smollm3-unlike", "qwen3_5_moe-all"])
def test_two_processes_give_the_results_of_one_though_one_runs_out_of_pairs(tmp_path, name):
    logs, command = [tmp_path / "0.log", tmp_path / "1.log"], [sys.executable, "-c", ON_RANKS, name]
    with ExitStack() as stack:
        processes = [
            stack.enter_context(running(command, log, env=environment, cwd=ROOT / "tests"))
            for log, environment in zip(logs, as_slurm_would(tmp_path, 2), strict=True)
        ]
        for process, log in zip(processes, logs, strict=True):
            assert process.wait(DEADLINE) == 0, log.read_text()
            on_one, on_two = json.loads(log.read_text().splitlines()[-1])
            assert on_two == pytest.approx(on_one, rel=1e-4)

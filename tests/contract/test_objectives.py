"""An engine's part of the objectives, against its own plain logits and its next-token gradients."""

import numpy as np
import pytest

from objective_cases import assert_same_gradients, combined_gradients, log_probs_of, log_softmax, replies_to
from packed_models import packed_twins
from support import MODELS, language_engine, random_batch
from unified_trainer.config.objective import DistillConfig, DpoConfig
from unified_trainer.engine import targets
from unified_trainer.engine.protocol import NO_TARGET
from unified_trainer.models.families import LlamaConfig
from unified_trainer.objectives.distill import Distillation
from unified_trainer.objectives.preferences import REFERENCE, Dpo
from unified_trainer.objectives.replies import ReplyBatcher, Row
from unified_trainer.objectives.tokens import with_token_weights

PAIRS = [replies_to(6, 9, 4), replies_to(3, 1, 7, seed=1)]
SCORES = np.array([[-50.0, -21.0], [-4.0, -45.0]], np.float32)
ADAPTED = LlamaConfig(
    **{"layers": 1, "width": 32, "heads": 2, "ffn_width": 32, "context_length": 16},
    **{"pretrained": "base", "lora": {"rank": 2, "train_tokens": [int(PAIRS[0][0].tokens[7])]}},
)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(targets, "_CPU_CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(targets, "_SMALLEST_CHUNK", 8)


def check_dpo(engine):
    engine.use_objective(Dpo(DpoConfig(beta=0.2)))
    rows = [Row(pair, of_row={REFERENCE: scores}) for pair, scores in zip(PAIRS, SCORES, strict=True)]
    batcher = ReplyBatcher(2, shares_prompts=True)
    [batch] = batcher.batches(rows)
    batch = {name: np.concatenate([x, x[:1] * (name != "token_weights")]) for name, x in batch.items()}
    batch["labels"][-1] = NO_TARGET  # A row that only fills the batch up

    log_probs = [[log_probs_of(engine, reply) for reply in pair] for pair in PAIRS]
    for index, found in batcher.token_values(engine, rows):
        np.testing.assert_allclose(np.concatenate(found), np.concatenate(log_probs[index]), atol=1e-4)
    ratios = np.array([[side.sum() for side in pair] for pair in log_probs]) - SCORES
    margins = 0.2 * (ratios[:, 0] - ratios[:, 1])
    mean, weight, metrics = engine.evaluate(batch)
    assert (float(mean), float(weight)) == (pytest.approx(np.log1p(np.exp(-margins)).mean(), abs=1e-4), 2)
    assert float(metrics["margin"]) == pytest.approx(margins.mean(), abs=1e-4)
    assert float(metrics["accuracy"]) == (margins > 0).mean()

    slopes = 0.2 / (1 + np.exp(margins)) / 2
    expected = combined_gradients(engine, PAIRS[0] + PAIRS[1], np.outer(slopes, [-1, 1]).ravel())
    assert_same_gradients(engine.gradients(batch), expected)


@pytest.mark.parametrize("name", ["llama-grouped-tied", pytest.param("rwkv7", marks=pytest.mark.slow)])
def test_dpo_is_its_formula_on_each_reply_alone(backend, name):
    check_dpo(language_engine(backend, MODELS[name]))


def test_dpo_under_a_packed_head_with_a_row_that_trains(backend):
    check_dpo(packed_twins(backend, ADAPTED)[0])


def test_distillation_from_a_packed_teacher_of_another_family(backend):
    student, [teacher, _] = language_engine(backend, MODELS["gpt2"]), packed_twins(backend, ADAPTED)
    settings = DistillConfig(teacher="teacher", temperature=2, next_token_weight=0.5)
    student.use_objective(Distillation(settings), teacher)
    batch = random_batch()
    has_target = batch["labels"] != NO_TARGET
    taught = log_softmax(teacher.logits(batch["input_ids"])[has_target] / 2)

    def losses():
        logits = student.logits(batch["input_ids"])[has_target]
        cross_entropy = -log_softmax(logits)[np.arange(len(logits)), batch["labels"][has_target]].mean()
        return (np.exp(taught) * (taught - log_softmax(logits / 2))).sum(-1).mean(), cross_entropy

    kl, cross_entropy = losses()
    mean, weight, metrics = student.evaluate(with_token_weights(batch))
    assert (float(mean), float(weight)) == (pytest.approx(kl + cross_entropy / 2, abs=1e-4), has_target.sum())
    assert [float(metrics[name]) for name in ("kl", "cross_entropy")] == pytest.approx(
        [kl, cross_entropy], 1e-4
    )
    assert float(student.evaluate(batch).mean) == pytest.approx(cross_entropy, abs=1e-4)

    # Along the gradient, the loss changes by the square of its norm.
    gradients = student.gradients(with_token_weights(batch))
    weights, ends = {name: student.read("weights", name) for name in gradients}, []
    for step in (2e-3, -2e-3):
        for name, weight in weights.items():
            student.write("weights", name, weight + step * gradients[name])
        ends.append(np.dot(losses(), [1, 0.5]))
    square = sum(np.square(gradient).sum() for gradient in gradients.values())
    assert (ends[0] - ends[1]) / 4e-3 == pytest.approx(square, rel=2e-3)

"""What is MLX's own in computing an objective: its sums, its filler tokens, its traces and its memory."""

from dataclasses import replace

import numpy as np
import pytest

mx = pytest.importorskip("mlx.core")

from objective_cases import assert_same_gradients, log_softmax
from support import inference_recipe, language_engine, random_batch
from unified_trainer.config.objective import DistillConfig
from unified_trainer.engine import targets
from unified_trainer.engine.objective import TokenValues
from unified_trainer.engine.protocol import NO_TARGET, Step, StepBatch
from unified_trainer.models.families import LlamaConfig
from unified_trainer.objectives.distill import Distillation
from unified_trainer.objectives.tokens import TokenObjective, with_token_weights
from unified_trainer_mlx.objective import XP

SIZES = {"layers": 1, "width": 8, "heads": 1, "ffn_width": 8, "context_length": 64}
LORA = {"pretrained": "base", "lora": {"rank": 1, "targets": ["q_proj"]}}
DISTILLATION = Distillation(DistillConfig(teacher="teacher"))
both_heads = pytest.mark.parametrize("options", [{}, LORA], ids=["trained", "frozen"])


def engine_for(jit_compile=False, **options):
    model = LlamaConfig(**SIZES, **options)
    return language_engine("mlx", model, replace(inference_recipe(model), jit_compile=jit_compile))


def test_log_softmax_keeps_the_small_terms_of_a_large_vocabulary():
    logits = np.random.RandomState(0).normal(size=(2, 250_000)).astype(np.float32)
    logits[:, 0] = 14, 19  # Beside the second, each of the others is lost in fp32.
    grad = np.eye(2, 250_000, dtype=np.float32)
    [found], [gradient] = mx.vjp(XP.log_softmax, [mx.array(logits)], [mx.array(grad)])
    np.testing.assert_allclose(found, log_softmax(logits), rtol=0, atol=1e-5)
    np.testing.assert_allclose(gradient, grad - np.exp(log_softmax(logits)), rtol=0, atol=1e-5)


class InfiniteAtFillers(TokenObjective):
    """The cross-entropy, but for the label 0."""

    def per_token(self, xp, chunk):
        return TokenValues(-super().per_token(xp, chunk).value / (chunk.labels > 0))


@both_heads
def test_tokens_without_a_target_count_for_nothing(options):
    engine, batch = engine_for(**options), random_batch(2, 9)
    engine.use_objective(InfiniteAtFillers())
    batch["labels"][batch["labels"] == 0] = 1
    for name in engine.layouts()["weights"].stored:
        engine.write("weights", name, engine.read("weights", name) + 0.1)  # LoRA starts with a zero.
    assert_same_gradients(engine.gradients(with_token_weights(batch)), engine.gradients(batch))
    batch["labels"][:] = NO_TARGET
    assert [float(x) for x in engine.evaluate(with_token_weights(batch))[:2]] == [0, 0]
    assert not any(gradient.any() for gradient in engine.gradients(with_token_weights(batch)).values())


def test_compiled_functions_follow_the_teacher_and_the_objective():
    student, teacher, batch = engine_for(True), engine_for(True), with_token_weights(random_batch(1, 40))
    student.use_objective(DISTILLATION, teacher)
    assert float(student.evaluate(batch).mean) == pytest.approx(0, abs=1e-6)
    teacher.write("weights", "lm_head.weight", np.zeros((256, 8), np.float32))
    log_probs, has_target = log_softmax(student.logits(batch["input_ids"])), batch["labels"] != NO_TARGET
    from_uniform = -np.log(256) - log_probs.mean(-1)
    np.testing.assert_allclose(student.token_values(batch), from_uniform * has_target, atol=1e-5)
    assert float(student.evaluate(batch).mean) == pytest.approx(from_uniform[has_target].mean(), abs=1e-5)
    student.use_objective(InfiniteAtFillers())
    assert float(student.evaluate(batch).mean) > 5


@both_heads
@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_no_pass_holds_the_logits_of_a_whole_batch(monkeypatch, options, jit_compile):
    monkeypatch.setattr(targets, "_CPU_CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(targets, "_ACCELERATOR_CHUNK_ELEMENTS", 1)
    ids, batch = 2048, with_token_weights(random_batch(64, 64))
    engine = engine_for(jit_compile, vocab_size=ids, **options)
    engine.use_objective(DISTILLATION, engine_for(vocab_size=ids))
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    float(engine.step(Step(1, StepBatch([batch], batch["labels"].size), 1e-3, [0])).loss)
    engine.token_values(batch)
    assert mx.get_peak_memory() - before < 4 * ids * batch["labels"].size  # It takes under half.

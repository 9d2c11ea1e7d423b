"""What is JAX's own in the objectives: the masks of a shared prompt, the programs, and several devices."""

import re

import pytest

jax = pytest.importorskip("jax")

import numpy as np

from jax_steps import engine_for, on_two_devices, pretend
from objective_cases import replies_to
from plain_attention import assert_attends, packed_batch, plain_attention, random_inputs
from support import MODELS, language_engine, random_batch
from unified_trainer.config.objective import DistillConfig
from unified_trainer.config.schema import OptimizerConfig, TrainingConfig
from unified_trainer.distributed.assignment import SINGLE_DEVICE, DeviceAssignment
from unified_trainer.engine import targets
from unified_trainer.engine.objective import Objective, TokenValues
from unified_trainer.engine.protocol import NO_TARGET, WEIGHTS, Step, StepBatch
from unified_trainer.engine.recipe import Recipe
from unified_trainer.models.families import GPT2Config, LlamaConfig
from unified_trainer.models.forward import BatchContext
from unified_trainer.objectives.distill import Distillation
from unified_trainer.objectives.replies import ReplyBatcher, Row
from unified_trainer.objectives.tokens import TokenObjective, with_token_weights
from unified_trainer_jax.layers.dispatch import attend
from unified_trainer_jax.layers.mask import build_mask, with_prefix_lengths
from unified_trainer_jax.objective import TEACHER

TINY = {"layers": 1, "width": 16, "heads": 2, "context_length": 16}
DISTILLATION = Distillation(DistillConfig(teacher="teacher", next_token_weight=0.5))


def attend_after_prefixes(q, k, v, grad, rows, window):
    """Each of `rows` has the length of its prefix, and then those of its documents."""
    segments = np.stack([np.repeat([targets.SHARED, *range(1, len(row))], row) for row in rows])

    @jax.jit
    def run(q, k, v, grad, batch):
        mask = build_mask(BatchContext({"input_ids": q, **batch}, None), window)
        output, backward = jax.vjp(lambda *qkv: attend(*qkv, mask).reshape(q.shape), q, k, v)
        return output, *backward(grad)

    return run(q, k, v, grad, with_prefix_lengths({"segment_ids": segments}))


@pytest.mark.parametrize(
    ("rows", "window"),
    [
        ([[150, 260, 1, 190], [3, 400, 198]], None),
        ([[270, 250, 81], [0, 400, 201]], 100),
        ([[9, 12, 9], [2, 1, 27]], 5),
    ],
    ids=["blocks", "window", "dense"],
)
def test_a_document_attends_as_after_its_own_copy_of_the_prefix(rows, window):
    q, k, v, grad = inputs = random_inputs(2, sum(rows[0]), 4, 2, 8)
    expected = [np.zeros(x.shape) for x in (q, q, k, v)]
    for row, lengths in enumerate(rows):
        prefix, *documents = np.split(np.arange(q.shape[1]), np.cumsum(lengths)[:-1])
        for own in filter(len, (prefix, *documents)):
            seen = np.union1d(prefix, own)
            *qkv, of_seen = (x[row, seen][None] for x in inputs)
            is_own = np.isin(seen, own)[:, None, None]
            output, *gradients = plain_attention(*qkv, of_seen * is_own, None, window)
            for total, part in zip(expected, (output * is_own, *gradients), strict=True):
                total[row, seen] += part[0]
    assert_attends(attend_after_prefixes(q, k, v, grad, rows, window), expected)


def test_blocks_between_the_prefix_and_a_document_are_skipped():
    """A block that was visited would spread a NaN, even where its scores are masked."""
    q, k, v, grad = random_inputs(2, 601, 4, 2, 8)
    v[:, 128:384] = np.nan
    output, grad_q, *_ = attend_after_prefixes(q, k, v, grad, [[100, 284, 217]] * 2, None)
    assert np.isfinite([output[:, 384:].sum(), grad_q[:, 384:].sum()]).all()


@pytest.mark.parametrize(("name", "kernel"), [("H100", "cuDNN"), ("TPU", "splash")])
def test_only_a_batch_that_may_share_a_prefix_goes_without_the_fused_kernel(monkeypatch, name, kernel):
    pretend(monkeypatch, name)
    engine = engine_for(LlamaConfig(**TINY), "bf16")
    [replies] = ReplyBatcher(1, True).batches([Row(replies_to(9, 100, 100))])
    engine.use_objective(Objective())
    assert (engine.attention_path(replies), engine.attention_path(packed_batch(256))) == ("blocks", kernel)
    engine.use_objective(DISTILLATION)
    assert engine.attention_path(with_token_weights(packed_batch(256))) == kernel


def test_a_step_has_the_logits_of_one_chunk_and_takes_the_teacher_as_arguments(monkeypatch):
    monkeypatch.setattr(targets, "_CPU_CHUNK_ELEMENTS", 1)
    student, teacher = (engine_for(family(**TINY, vocab_size=1001)) for family in (LlamaConfig, GPT2Config))
    student.use_objective(DISTILLATION, teacher)
    batch = student._training_inputs(with_token_weights(random_batch(20)))
    assert all(batch[TEACHER].tensors[name] is tensor for name, tensor in teacher.tensors[WEIGHTS].items())
    step = student._step.trace(student.tensors, student.counters, {}, batch, np.zeros(4, np.uint32))
    assert all(1001 not in np.shape(constant) for constant in step.jaxpr.consts)
    shapes = set(re.findall(r"tensor<((?:\d+x)*1001x(?:\d+x)*)f32", step.lower().as_text()))
    assert max(np.prod([int(size) for size in shape.split("x")[:-1]]) for shape in shapes) == 64 * 1001


class UndefinedOnFillers(TokenObjective):
    def per_token(self, xp, chunk):
        return TokenValues(-super().per_token(xp, chunk).value / (chunk.labels > 0))


def test_tokens_and_batches_without_targets_never_reach_an_objective():
    engine, batch = language_engine("jax", LlamaConfig(**TINY)), random_batch()
    batch["labels"][batch["labels"] == 0] = NO_TARGET
    empty = batch | {"labels": np.full_like(batch["labels"], NO_TARGET)}
    expected = float(engine.evaluate(batch).mean)
    engine.use_objective(UndefinedOnFillers())
    batches = [with_token_weights(empty), with_token_weights(batch)]
    result = engine.step(Step(1, StepBatch(batches, 40.0), 0.1, [0, 0]))
    assert float(result.loss) == pytest.approx(expected, 1e-5) and 0 < float(result.grad_norm) < np.inf


def distil(assignment, model=None):
    """Return this process's values of a batch, its loss, and the loss and the gradient's norm of a step."""
    model = model or LlamaConfig(**TINY)
    settings = OptimizerConfig(name="sgd"), TrainingConfig(precision="fp32", jit_compile=True)
    student = language_engine("jax", model, Recipe.create(model.trained(), *settings, assignment))
    teacher = language_engine("jax", GPT2Config(**TINY))
    student.use_objective(DISTILLATION, teacher)
    for name, tensor in teacher.tensors[WEIGHTS].items():
        first = student._teacher.tensors[name].addressable_shards[0].data
        assert first.unsafe_buffer_pointer() == tensor.unsafe_buffer_pointer()

    batch = random_batch(4)
    batch["labels"][2] = NO_TARGET
    [rows], _ = assignment.micro_batches(4, 4)
    batch = {name: x[rows] for name, x in with_token_weights(batch).items()}
    values, loss = student.token_values(batch), student.evaluate(batch)
    result = student.step(Step(1, StepBatch([batch], 40.0), 0.1, [0]))
    return values, [*map(float, (loss.mean, loss.weight, loss.metrics["kl"], result.loss, result.grad_norm))]


def compare_with_one_device(assignment, name=None):
    (values, numbers), (all_values, expected) = (
        distil(devices, MODELS.get(name)) for devices in (assignment, SINGLE_DEVICE)
    )
    [rows], _ = assignment.micro_batches(4, 4)
    np.testing.assert_allclose(values, all_values[rows], atol=1e-5)
    np.testing.assert_allclose(numbers, expected, rtol=1e-5)


def test_a_sharded_student_learns_as_on_one_device():
    devices = DeviceAssignment(2, 0, 2, shard_size=2)
    done = on_two_devices(f"from test_jax_objectives import *; compare_with_one_device({devices})")
    assert done.returncode == 0, done.stderr

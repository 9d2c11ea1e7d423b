"""Steps on long rows in chunks, and the same steps on whole rows. They import no framework."""

import numpy as np

from objective_cases import assert_same_gradients, replies_to
from support import language_engine
from unified_trainer.config.objective import DistillConfig, DpoConfig, GrpoConfig
from unified_trainer.config.schema import OptimizerConfig, TrainingConfig
from unified_trainer.data.packing.bins import Segment, collate_rows
from unified_trainer.distributed.assignment import SINGLE_DEVICE
from unified_trainer.engine.protocol import NO_TARGET, WEIGHTS, Step, StepBatch
from unified_trainer.engine.recipe import Recipe
from unified_trainer.models.families import RWKV7Config
from unified_trainer.objectives.distill import Distillation
from unified_trainer.objectives.grpo import ADVANTAGES, Grpo
from unified_trainer.objectives.preferences import REFERENCE, Dpo
from unified_trainer.objectives.replies import ReplyBatcher, Row, target_count
from unified_trainer.objectives.tokens import with_token_weights

RANKS = dict.fromkeys(("decay_low_rank", "a_low_rank", "v_low_rank", "g_low_rank"), 4)
SIZES = {"layers": 2, "width": 32, "head_size": 32, "ffn_width": 32, **RANKS}
MODEL = RWKV7Config(**SIZES)
CHUNK = 16
_SGD = OptimizerConfig(name="sgd", weight_decay=0, max_grad_norm=None)


def engine_for(backend, chunk_length, model=MODEL, assignment=SINGLE_DEVICE, **training):
    """An engine whose state remembers for long, so that a chunk that misses any of it shows."""
    settings = {"precision": "fp32", "jit_compile": backend == "jax"} | training
    recipe = Recipe.create(
        model.trained(), _SGD, TrainingConfig(chunk_length=chunk_length, **settings), assignment
    )
    engine, random = language_engine(backend, model, recipe), np.random.RandomState(0)
    for one in model.trained():
        if one.name.endswith(".w0"):
            engine.write(WEIGHTS, one.name, np.full(one.shape, -3, np.float32))
        elif "lora" in one.name or "time_state" in one.name:
            engine.write(WEIGHTS, one.name, random.normal(0, 0.2, one.shape).astype(np.float32))
    return engine


def weights_of(engine):
    return {name: engine.read(WEIGHTS, name) for name in engine.layouts()[WEIGHTS].stored}


def step_on(engine, batches, weight=None, rate=1024.0):
    """A step's result and its gradients, read from an update that is then undone."""
    weight = weight or sum(int((batch["labels"] != NO_TARGET).sum()) for batch in batches)
    before = weights_of(engine)
    step = Step(1, StepBatch(batches, weight=weight), rate, range(7, 7 + len(batches)))
    result = engine.step(step)
    gradients = {name: (before[name] - after) / rate for name, after in weights_of(engine).items()}
    for name, value in before.items():
        engine.write(WEIGHTS, name, value)
    return result, gradients


def assert_same_step(found, expected, tolerance=1e-4):
    (result, gradients), (other, others) = found, expected
    numbers = [
        [one.loss, one.grad_norm, *map(one.metrics.get, sorted(other.metrics))] for one in (result, other)
    ]
    np.testing.assert_allclose(*([float(x) for x in own] for own in numbers), rtol=tolerance, atol=1e-6)
    assert_same_gradients(gradients, others, tolerance)


def assert_same_loss(found, expected, tolerance=1e-5):
    assert float(found.weight) == float(expected.weight) and found.metrics.keys() == expected.metrics.keys()
    numbers = [[one.mean, *map(one.metrics.get, sorted(one.metrics))] for one in (found, expected)]
    np.testing.assert_allclose(*([float(x) for x in own] for own in numbers), rtol=tolerance, atol=1e-6)


def documents(*rows, width=60):
    """Packed rows. A document is its length, and the number of its tokens before the first target."""
    random = np.random.RandomState(3)

    def document(length, prompt):
        return Segment(random.randint(256, size=length + 1), np.arange(length + 1) > prompt)

    return collate_rows([[document(*one) for one in row] for row in rows], len(rows), width, isolated=True)


PACKED = documents([(16, 0), (1, 0), (43, 2)], [(52, 33)])
"""Documents start at a chunk's first and second token. A row has padding, and two chunks without a target."""
SHORT = documents([(20, 18)], [(3, 0), (16, 0)])
"""Its last two chunks are padding."""


def replies(groups, assignment=SINGLE_DEVICE):
    """Rows of replies to a shared prompt, with the fields of both DPO and GRPO."""
    random, rows = np.random.RandomState(4), []
    for seed, lengths in enumerate(groups):
        own = replies_to(*lengths, seed=seed)
        counts = list(map(target_count, own))
        advantages = random.normal(size=len(own)).repeat(counts)
        rows.append(Row(own, {ADVANTAGES: advantages}, {REFERENCE: -6.0 * np.array(counts[:2])}))
    [batch] = ReplyBatcher(len(rows) // assignment.devices, True, assignment).batches(rows)
    return batch


PAIRS, GROUPS = [(20, 14, 9), (3, 2, 5)], [(9, 12, 1, 20), (2, 7, 3)]
OBJECTIVES = {
    "dpo": (Dpo(DpoConfig(beta=0.05)), replies(PAIRS), len(PAIRS)),
    "ipo": (Dpo(DpoConfig(loss="ipo")), replies(PAIRS), len(PAIRS)),
    "grpo": (Grpo(GrpoConfig(rewards="last_number")), replies(GROUPS), None),
    "distill": (Distillation(DistillConfig(teacher="unused")), with_token_weights(PACKED), None),
}
"""Each with a batch, and the weight of that if it is not the number of targets."""

"""The objectives on each of torch's engines and settings, against plain logits or one plain device."""

import runpy
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from forks import PRELOADED, on_ranks
from objective_cases import alone, assert_same_gradients, log_softmax, replies_to
from support import MODELS, language_engine, random_batch
from torch_ranks import ADAPTED, PACKED, lively_engine, step_of
from unified_trainer.config.objective import DistillConfig, DpoConfig
from unified_trainer.config.schema import OptimizerConfig, TrainingConfig
from unified_trainer.distributed.assignment import SINGLE_DEVICE, DeviceAssignment
from unified_trainer.distributed.world import launched_rank
from unified_trainer.engine import targets
from unified_trainer.engine.protocol import NO_TARGET, WEIGHTS, Step, StepBatch
from unified_trainer.jobs import model_loading
from unified_trainer.model_io.loading import open_model
from unified_trainer.models import TransformersConfig
from unified_trainer.models.lora import LoraConfig
from unified_trainer.objectives.distill import Distillation
from unified_trainer.objectives.preferences import REFERENCE, Dpo
from unified_trainer.objectives.replies import ReplyBatcher, Row
from unified_trainer.objectives.tokens import with_token_weights
from unified_trainer.plugins.backends import find_backend
from unified_trainer_torch.backend import init_distributed
from unified_trainer_torch.layers import dispatch
from unified_trainer_torch.layers.mask import BLOCK

pytestmark = pytest.mark.slow

PRELOADED += ["unified_trainer_torch.transformers_model.sharded", "transformers.modeling_utils"]

BETA = 0.05
DISTILLATION = Distillation(DistillConfig(teacher="teacher", temperature=2, next_token_weight=0.5))
PAIRS = [replies_to(6, 9, 4), replies_to(3, 1, 7, seed=1), replies_to(8, 5, 5, seed=2)]
LONG_PAIRS = [replies_to(BLOCK + 9, 30, 4), replies_to(3, BLOCK + 5, 20, seed=1)]
BUILT_IN = {
    "tied": MODELS["llama-grouped-tied"],
    "lora": ADAPTED.model_copy(update={"lora": LoraConfig(rank=2, alpha=2)}),
    "packed": PACKED["llama"],
    "experts": MODELS["gemma4-all"],
    "rwkv7": MODELS["rwkv7"],
    "delta_net": MODELS["qwen3_5_moe-all"],
}
SIZES = {"vocab_size": 256, "hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 12}
SIZES |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
KINDS = {
    "gemma2": {"final_logit_softcapping": 1.0, "sliding_window": 4},
    "mixtral": {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.1},
}
LIBRARY = ["gemma2", "gemma2+lora", "mixtral"]


def use_small_chunks(setattr=setattr):
    setattr(targets, "_CPU_CHUNK_ELEMENTS", 1)
    setattr(targets, "_SMALLEST_CHUNK", 8)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    use_small_chunks(monkeypatch.setattr)
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    torch.manual_seed(0)
    for kind, settings in KINDS.items():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | settings))
        for weight in model.parameters():
            weight.data += 0.2 * torch.randn_like(weight)
        model.save_pretrained(folder / kind)
    return folder


def build(name, folder, assignment=SINGLE_DEVICE, **training):
    training = {"precision": "fp32", **training}
    if name in BUILT_IN:
        return lively_engine(BUILT_IN[name], assignment, **training)
    kind, _, lora = name.partition("+")
    saved = open_model(folder / kind)
    changes = {"lora": LoraConfig(rank=2), "frozen_dtype": "fp32"} if lora else {}
    config = TransformersConfig(pretrained=str(folder / kind), vocab_size=256).model_copy(update=changes)
    settings = OptimizerConfig(), TrainingConfig(**training), assignment
    engine = model_loading.language_engine(config, find_backend("torch"), saved, *settings)
    random = np.random.RandomState(0)
    for one in engine.adapter_plan.parameters() if lora else ():
        engine.write(WEIGHTS, one.name, random.normal(0, 0.2, one.shape).astype(np.float32))
    return engine


def rows_of(pairs):
    """Pairs with a reference that is near enough to the model for each to have a gradient."""
    scores = ([-6.0 * reply.trained.sum() for reply in pair] for pair in pairs)
    return [Row(pair, of_row={REFERENCE: np.array(score)}) for pair, score in zip(pairs, scores, strict=True)]


def log_probs_alone(engine, reply):
    log_probs = log_softmax(engine.logits(reply.tokens[None, :-1])[0])
    return log_probs[np.arange(len(log_probs)), reply.tokens[1:]][reply.trained[1:]]


def check_dpo(engine, pairs, *, shares_prompts):
    """The next-token gradients that it expects would include a balancing loss, so the model has none."""
    engine.use_objective(Dpo(DpoConfig(beta=BETA)))
    rows, batcher, expected = rows_of(pairs), ReplyBatcher(len(pairs), shares_prompts), {}
    for index, found in batcher.token_values(engine, rows):
        log_probs = [log_probs_alone(engine, reply) for reply in pairs[index]]
        np.testing.assert_allclose(np.concatenate(found), np.concatenate(log_probs), atol=5e-4)
        won, lost = [side.sum() for side in log_probs] - rows[index].of_row[REFERENCE]
        slope = BETA / (1 + np.exp(BETA * (won - lost))) / len(pairs)
        for reply, sign in zip(pairs[index], (1, -1), strict=True):
            for name, gradient in engine.gradients(alone(reply, len(reply.tokens))).items():
                expected[name] = expected.get(name, 0) + sign * slope * reply.trained.sum() * gradient
    [batch] = batcher.batches(rows)
    assert_same_gradients(engine.gradients(batch), expected, 5e-4)


@pytest.mark.parametrize("kernel", ["cpu", "efficient", "unfused"])
@pytest.mark.parametrize("pairs", [PAIRS, LONG_PAIRS], ids=["short", "long"])
@pytest.mark.parametrize("name", ["smollm3-unlike", "gemma4-all", "gpt_oss-all", "gpt2", "qwen3_5_moe-all"])
def test_replies_that_share_a_prompt_are_as_if_alone(monkeypatch, name, pairs, kernel):
    monkeypatch.setattr(dispatch, "best_kernel", lambda *_: kernel)
    changes = {"context_length": 2 * BLOCK, "balance_weight": 0.0}
    check_dpo(language_engine("torch", MODELS[name].model_copy(update=changes)), pairs, shares_prompts=True)


@pytest.mark.parametrize("name", ["gemma2", "gemma2+lora"])
def test_dpo_on_a_model_of_transformers_with_a_capped_head(folder, name):
    check_dpo(build(name, folder), PAIRS, shares_prompts=False)


@pytest.mark.parametrize("names", [("gemma2+lora", "experts"), ("tied", "gemma2"), ("gemma2", "mixtral")])
def test_either_kind_of_engine_teaches_the_other(folder, names):
    (student, teacher), batch = (build(name, folder) for name in names), random_batch()
    student.use_objective(DISTILLATION, teacher)
    has_target = batch["labels"] != NO_TARGET
    own, taught = (log_softmax(one.logits(batch["input_ids"])[has_target] / 2) for one in (student, teacher))
    kl = student.evaluate(with_token_weights(batch)).metrics["kl"]
    assert float(kl) == pytest.approx((np.exp(taught) * (taught - own)).sum(-1).mean(), rel=1e-3)


def dpo_numbers(name, folder, assignment=SINGLE_DEVICE, **training):
    """Three pairs in micro-batches of one leave the second of two ranks without any in the last."""
    engine = build(name, folder, assignment, **training)
    engine.use_objective(Dpo(DpoConfig(beta=BETA)))
    rows, batcher = rows_of(PAIRS), ReplyBatcher(1, name in BUILT_IN, assignment)
    batches = list(batcher.batches(rows))
    numbers = trained_numbers(engine, Step(1, StepBatch(batches, len(rows)), 1e-3, [0] * len(batches)))
    return numbers, {index: np.concatenate(found) for index, found in batcher.token_values(engine, rows)}


def distillation_numbers(name, folder, assignment=SINGLE_DEVICE, **training):
    """The rows have unlike numbers of documents, and the last has no target."""
    engine = build(name, folder, assignment, **training)
    engine.use_objective(DISTILLATION, build("gemma2" if name == "tied" else "packed", folder))
    rows = random_batch(4)
    rows["segment_ids"] = (np.arange(16) >= np.array([[16], [3], [12], [16]])).astype(np.int32)
    rows["position_ids"] = (np.arange(16) - rows["segment_ids"] * [[16], [3], [12], [16]]).astype(np.int32)
    rows["labels"][3] = NO_TARGET
    batches = [with_token_weights({key: x[at : at + 1] for key, x in rows.items()}) for at in range(4)]
    step, own = step_of(*batches), batches[assignment.first :: assignment.devices]
    step = Step(1, replace(step.batch, micro_batches=own), 1e-3, [0] * len(own))
    return trained_numbers(engine, step), {}


def trained_numbers(engine, step):
    """The losses and norms of two steps, and then the loss in evaluation mode."""
    numbers = [float(number) for _ in range(2) for number in engine.step(step)[:2]]
    losses = [engine.evaluate(batch) for batch in step.batch.micro_batches]
    return [*numbers, float(sum(one.mean * one.weight for one in losses))]


SETTINGS = {
    "checkpointing": ({"activation_checkpointing": True}, 1e-5),
    "compiled": ({"jit_compile": True}, 1e-3),
    "bf16": ({"precision": "bf16", "activation_checkpointing": True}, 0.1),
    "fp16": ({"precision": "fp16", "loss_scale": 128}, 0.03),
}
"""Each with its tolerance. In half precision, a router may choose another expert."""


@pytest.mark.parametrize("numbers_of", [dpo_numbers, distillation_numbers])
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", [*BUILT_IN, *LIBRARY])
def test_a_setting_changes_only_the_rounding(folder, name, setting, numbers_of):
    training, tolerance = SETTINGS[setting]
    assert numbers_of(name, folder, **training)[0] == pytest.approx(
        numbers_of(name, folder)[0], rel=tolerance
    )


def compare_ranks_with_one_device(name, folder):
    use_small_chunks()
    rank_info = launched_rank()
    replicated, sharded = (DeviceAssignment(2, rank_info.rank, shard_size=size) for size in (1, 2))
    world = init_distributed(rank_info, replicated)
    for numbers_of in (dpo_numbers, distillation_numbers):
        expected, expected_values = numbers_of(name, folder)
        for assignment, checkpointing in ((replicated, False), (sharded, False), (sharded, True)):
            numbers, values = numbers_of(name, folder, assignment, activation_checkpointing=checkpointing)
            assert numbers == pytest.approx(expected, rel=1e-3), (numbers_of, assignment, numbers, expected)
            for index, found in values.items():
                np.testing.assert_allclose(found, expected_values[index], atol=5e-3)
        assert numbers_of(name, folder, sharded, precision="bf16")[0] == pytest.approx(expected, rel=0.1)
    world.shutdown()


@pytest.mark.parametrize("name", [*BUILT_IN, *LIBRARY])
def test_two_ranks_train_as_one_device(folder, name):
    """A rank cannot import a file of tests, so it runs this one as a script."""
    on_ranks(2, runpy.run_path, __file__, {"CASE": (name, folder)}, "__main__")


if __name__ == "__main__":
    compare_ranks_with_one_device(*globals()["CASE"])

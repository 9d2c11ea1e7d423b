"""Routers, their balancing loss, and stacked experts under Muon and on several devices."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ranks import HELD_OUT, assert_alike, finish
from support import SIZES, language_engine, lively_weights, orthogonal, random_batch
from unified_trainer.config.schema import OptimizerConfig, TrainingConfig
from unified_trainer.data.feed import make_step_batch
from unified_trainer.engine.protocol import WEIGHTS, Step
from unified_trainer.engine.recipe import MOMENTUM, Recipe
from unified_trainer.models.balancing import summarized
from unified_trainer.models.families import Qwen3MoeConfig

MODEL = Qwen3MoeConfig(**SIZES | {"layers": 1}, experts=4, active_experts=2, balance_weight=0.5)
LAYER = "model.layers.0.mlp"
LENGTHS, TARGETS = (9, 4, 7), ([3, 4, 5, 6, 7, 8], [0, 1], [2, 6])
"""Three documents, with the indices of their targets. The second has tokens after its last."""


def documents():
    tokens = np.random.RandomState(4).randint(256, size=(3, 2, 9))
    for (ids, labels), length, targets in zip(tokens, LENGTHS, TARGETS, strict=True):
        yield ids[:length], np.where(np.isin(np.arange(length), targets), labels[:length], -100)


def batch_of(rows, length):
    """Rows of documents, padded with a document of its own."""
    names = ("input_ids", "labels", "position_ids", "segment_ids")
    batch = {name: np.full((len(rows), length), -100 * (name == "labels"), np.int32) for name in names}
    for row, packed in enumerate(rows):
        parts = [
            (ids, labels, np.arange(len(ids)), np.full(len(ids), n))
            for n, (ids, labels) in enumerate(packed, 1)
        ]
        for name, values in zip(names, map(np.concatenate, zip(*parts, strict=True)), strict=True):
            batch[name][row, : len(values)] = values
    return batch


def engine_for(backend, optimizer):
    training = TrainingConfig(jit_compile=backend == "jax")  # MLX would spend seconds in a C++ compiler.
    return language_engine(backend, MODEL, Recipe.create(MODEL.trained(), optimizer, training))


def silence(engine, *names):
    for name in names:
        engine.write(WEIGHTS, name, np.zeros_like(engine.read(WEIGHTS, name)))


def balance_by_hand(router):
    """The loss and the loads in float64, for a model whose attention adds nothing."""
    weights, loss, load = lively_weights(MODEL), 0, 0
    for (ids, _), targets in zip(documents(), TARGETS, strict=True):
        x = weights["model.embed_tokens.weight"][ids[: targets[-1] + 1]].astype(np.float64)
        x *= (
            weights["model.layers.0.post_attention_layernorm.weight"]
            / np.sqrt((x * x).mean(1) + 1e-6)[:, None]
        )
        probabilities = np.exp(x @ router.T) / np.exp(x @ router.T).sum(1, keepdims=True)
        share = np.bincount(probabilities.argsort()[:, -2:].ravel(), minlength=4) / len(x)
        loss += len(targets) / 10 * 4 * share @ probabilities.mean(0)
        load += len(targets) / 10 * share * 4 / 2
    return loss, load


def test_the_balancing_loss_depends_on_the_documents_alone(backend):
    """With silent experts, all of the router's gradient is this loss's."""
    engine, name = (
        engine_for(backend, OptimizerConfig(name="sgd", max_grad_norm=None)),
        f"{LAYER}.gate.weight",
    )
    router, (first, second, third) = lively_weights(MODEL)[name].astype(np.float64), documents()
    loss, load = balance_by_hand(router)
    nudges = np.eye(router.size).reshape(-1, *router.shape) * 1e-6
    slopes = [(balance_by_hand(router + nudge)[0] - loss) / 1e-6 for nudge in nudges]
    for micro_batches in (
        [batch_of([[first, second], [third]], 16)],
        [batch_of([[third]], 16), batch_of([[second], [first]], 16)],
    ):
        for key, value in lively_weights(MODEL).items():
            engine.write(WEIGHTS, key, value)
        silence(engine, "model.layers.0.self_attn.o_proj.weight", f"{LAYER}.experts.down_proj.weight")
        result = engine.step(Step(1, make_step_batch(micro_batches, None), 1.0, [0] * len(micro_batches)))
        expected = {"balance_loss": loss, "expert_load_max": load.max(), "expert_load_min": load.min()}
        assert summarized(result.metrics) == pytest.approx(expected, abs=1e-5)
        assert_allclose((router - engine.read(WEIGHTS, name)).ravel(), 0.5 * np.array(slopes), atol=1e-5)


def test_no_token_is_dropped_when_all_choose_the_same_experts(backend):
    """A router of zeros ties, and equal experts give what one of them would, whichever are chosen."""
    dense_model = MODEL.model_copy(update={"dense_layers": (0,), "ffn_width": MODEL.expert_width})
    dense, engine = language_engine(backend, dense_model), language_engine(backend, MODEL)
    weights = lively_weights(dense_model)
    gate, up, down = (weights.pop(f"{LAYER}.{name}_proj.weight") for name in ("gate", "up", "down"))
    weights[f"{LAYER}.experts.gate_up_proj.weight"] = np.stack([np.concatenate([gate, up])] * 4)
    weights[f"{LAYER}.experts.down_proj.weight"] = np.stack([down] * 4)
    for name, value in weights.items():
        engine.write(WEIGHTS, name, value)
    silence(engine, f"{LAYER}.gate.weight")
    batch = random_batch(rows=5, length=61)
    assert_allclose(engine.outputs(batch)["logits"], dense.outputs(batch)["logits"], atol=2e-5)
    name = f"{LAYER}.experts.down_proj.weight"
    gradient, expected = engine.gradients(batch)[name], dense.gradients(batch)[f"{LAYER}.down_proj.weight"]
    assert sorted(map(np.any, gradient)) == [False, False, True, True]
    assert_allclose(gradient.sum(0), expected, atol=1e-6)


def test_muon_takes_each_expert_by_itself(backend):
    engine, batch = engine_for(backend, OptimizerConfig(name="muon", max_grad_norm=None)), random_batch()
    name = f"{LAYER}.experts.gate_up_proj.weight"
    assert name in engine.layouts()[MOMENTUM].stored
    gradients = engine.gradients(batch)[name].astype(np.float64)
    engine.step(Step(1, make_step_batch([batch], None), 0.1, [0]))
    for before, after, gradient in zip(
        lively_weights(MODEL)[name], engine.read(WEIGHTS, name), gradients, strict=True
    ):
        assert_allclose(
            before - after, 0.1 * 0.2 * max(gradient.shape) ** 0.5 * orthogonal(gradient), atol=1e-4
        )


def test_two_devices_give_the_numbers_of_one(runs):
    """torch and JAX shard the experts, and MLX replicates them."""
    if runs.backend == "lightning":
        pytest.skip("It drives torch's sharding, which `test_devices` shows.")
    model = "model={type: gemma4, experts: 4, balance_weight: 0.1, layer_input_width: 4}"
    settings = model, *HELD_OUT, "training={batch_size: 5, micro_batch_size: 2, max_steps: 4}"
    settings += ("training.jit_compile=false",) * (runs.backend == "mlx")
    runs.train("whole", *settings)
    strategy = "data" if runs.backend == "mlx" else "fsdp"
    finish(runs, "run", *settings, f"parallel={{devices: 2, strategy: {strategy}}}", "--stop-at=3")
    if strategy == "fsdp":
        stacked = runs.manifest("run", 3)["tensors"]["weights"]["model.layers.0.experts.down_proj.weight"]
        assert [part["shape"][0] for part in stacked["slices"]] == [2, 2]
    runs.train("run", *settings)
    assert_alike(runs, "run", "whole")
    for key in ("balance_loss", "expert_load_max", "expert_load_min"):
        assert len(runs.column("run", key)) == 4
        assert runs.column("run", key) == pytest.approx(runs.column("whole", key), abs=1e-4)

"""What saves memory or work must change no number."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from decoding import all_logits
from support import MODELS, SIZES, cross_entropy, inference_recipe, language_engine, random_batch
from unified_trainer.engine.targets import chunk_size, deduplicate_prefix
from unified_trainer.models.families import LlamaConfig


def test_the_loss_in_chunks_and_its_gradient_are_those_of_all_logits(backend):
    model = LlamaConfig(layers=1, width=4, heads=1, context_length=64, vocab_size=2**17)
    engine, batch = language_engine(backend, model), random_batch(3, 64)
    labels = batch["labels"]
    assert (labels != -100).sum() > 2 * chunk_size(model.vocab_size, "fp32", on_cpu=True)
    *_, state, logits = engine.outputs(batch).values()
    assert float(engine.evaluate(batch).mean) == pytest.approx(cross_entropy(logits, labels).mean(), rel=1e-5)

    state, errors = state[labels != -100], np.exp(logits[labels != -100])
    errors /= errors.sum(1, keepdims=True)
    errors[np.arange(len(errors)), labels[labels != -100]] -= 1
    normed = state / np.sqrt((state**2).mean(1, keepdims=True) + model.norm_eps)
    scale, head = (engine.read("weights", f"{name}.weight") for name in ("model.norm", "lm_head"))
    gradients = engine.gradients(batch)
    assert_allclose(gradients["lm_head.weight"], errors.T @ (normed * scale) / len(errors), atol=1e-6)
    assert_allclose(gradients["model.norm.weight"], (errors @ head * normed).mean(0), atol=1e-5)


def packed(*rows, length):
    """Each document is its tokens, and how many of them come before the first target."""
    names = ("input_ids", "labels", "position_ids", "segment_ids")
    batch = {name: np.full((len(rows), length), -100 * (name == "labels"), np.int32) for name in names}
    for row, documents in enumerate(rows):
        at = 0
        for segment, (tokens, prompt) in enumerate(documents, 1):
            places = np.arange(len(tokens) - 1)
            labels = np.where(places >= prompt, tokens[1:], -100)
            for name, values in zip(names, (tokens[:-1], labels, places, segment), strict=True):
                batch[name][row, at + places] = values
            at += len(places)
    return batch


@pytest.mark.parametrize(
    ("model", "size"),
    [
        (LlamaConfig(**SIZES | {"context_length": 256}, kv_heads=2), 84),
        (MODELS["gpt2"].model_copy(update={"context_length": 64}), 20),
        (LlamaConfig(**SIZES | {"context_length": 64}, variant="mistral", sliding_window=14), 20),
    ],
    ids=["long", "short", "window"],
)
def test_documents_with_a_common_start_train_as_they_do_alone(backend, model, size):
    random = np.random.RandomState(0)
    documents = [
        (np.r_[start : start + 10, random.randint(256, size=size - 10)], prompt)
        for start, prompt in ((1, 12), (1, 9), (1, 14), (30, 12), (50, 12))
    ]
    batch = packed(documents[:3], documents[3:], length=3 * size)
    lengths = [
        (one["segment_ids"] > 0).sum(1) for one in (batch, deduplicate_prefix(batch, model.architecture()))
    ]
    assert (lengths[0] - lengths[1]).tolist() == [27, 0]

    engine = language_engine(backend, model)
    alone = packed(*([one] for one in documents), length=size)
    alone = {name: alone[name] for name in ("input_ids", "labels")}
    losses = cross_entropy(engine.outputs(alone)["logits"], alone["labels"])
    assert_allclose(list(map(float, engine.evaluate(batch)[:2])), [losses.mean(), len(losses)], rtol=1e-5)
    expected = engine.gradients(alone)
    for name, gradient in engine.gradients(batch).items():
        assert_allclose(gradient, expected[name], atol=1e-5, err_msg=name)


def test_queries_in_blocks_see_what_a_single_token_does(backend):
    model = LlamaConfig(layers=1, width=16, heads=2, context_length=150)
    engine, tokens = language_engine(backend, model), random_batch(1, 150)["input_ids"]
    decoder = engine.decoder(1)
    decoder.reserve(150)
    decoder.load(0, None)
    decoder.prefill(0, 0, tokens[0, :10])
    decoder.prefill(0, 10, tokens[0, 10:-2])
    last = decoder.step(np.array([148], np.int32), tokens[:, -2:].copy(), all_logits)
    assert_allclose(last, engine.outputs({"input_ids": tokens})["logits"][:, -2:], atol=2e-5)


@pytest.mark.parametrize(
    "model", ["{layers: 2, width: 16, heads: 2, dropout: 0.3}", "{type: rwkv7, layers: 2, width: 64}"]
)
def test_activation_checkpointing_trains_the_same_with_dropout_too(runs, backend, model):
    settings = [f"model={model}", "training.max_steps=3"]
    if backend == "mlx" and "rwkv7" in model:
        settings.append("training.jit_compile=false")  # It would spend a minute in a C++ compiler.
    runs.train("kept", *settings)
    runs.train("again", *settings, "training.activation_checkpointing=true")
    for key in ("loss", "grad_norm"):
        assert runs.column("again", key) == pytest.approx(runs.column("kept", key), rel=1e-5)


def test_activation_checkpointing_keeps_less(backend):
    model = LlamaConfig(layers=6, width=32, heads=4, context_length=64)
    plain, batch = inference_recipe(model), random_batch(8, 64)
    sizes = [
        KEPT[backend](language_engine(backend, model, recipe), batch)
        for recipe in (plain, replace(plain, activation_checkpointing=True))
    ]
    assert sizes[1] < sizes[0] / 2


def kept_by_torch(engine, batch):
    import torch

    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
        engine.loss_module(engine._on_device(batch))
    return sum(sizes)


def kept_by_jax(engine, batch):
    import jax

    def backward(weights):
        key = jax.random.key(0)
        return jax.vjp(lambda w: engine._run(w, batch, key, "train")[0].mean, weights)[1]

    kept = jax.eval_shape(backward, engine.tensors["weights"])
    return sum(leaf.size for leaf in jax.tree.leaves(kept))


def kept_by_mlx(engine, batch):
    import mlx.core as mx

    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    engine.gradients(batch)
    return mx.get_peak_memory() - before


KEPT = {"torch": kept_by_torch, "lightning": kept_by_torch, "jax": kept_by_jax, "mlx": kept_by_mlx}

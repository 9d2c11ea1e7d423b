"""Our models, training and exports against Transformers."""

import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from transformers import AutoModelForCausalLM, AutoTokenizer

from reference import SETTINGS, as_linear, logits_and_loss, losses_of_a_plain_loop, transformers_model
from support import (
    FIXTURES,
    MODELS,
    cli,
    language_engine,
    lively_weights,
    random_batch,
    run_python,
    write_text,
)
from unified_trainer import load_config, load_weights
from unified_trainer.jobs.export.export import export
from unified_trainer.jobs.generate import generate


@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if model.type in SETTINGS])
def test_logits_and_gradients(backend, name):
    """1e-4 of the largest magnitude leaves room for rounding, and none for a wrong epsilon or GELU."""
    model, batch = MODELS[name], random_batch()
    reference, engine = transformers_model(model, lively_weights(model)), language_engine(backend, model)
    logits, loss = logits_and_loss(reference, batch)
    loss.backward()
    assert_allclose(engine.outputs(batch)["logits"], logits.detach().numpy(), atol=2e-5)
    gradients = engine.gradients(batch)
    for key, parameter in reference.named_parameters():
        expected = as_linear(reference, key, parameter.grad).numpy()
        assert_allclose(gradients[key], expected, atol=1e-4 * np.abs(expected).max(), err_msg=key)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_thirty_steps_follow_a_plain_loop(runs, backend, family):
    """Each is within half of 1e-3 of one reference, so any two backends are within 1e-3."""
    settings = (f"model.type={family}", "model.layers=2", "model.width=32", "training.max_steps=30")
    settings += ("optimizer.learning_rate=3e-3",)  # At 1e-2, GPT-2's loss spikes, which magnifies rounding.
    runs.train("run", *settings)
    assert_allclose(
        runs.column("run"), losses_of_a_plain_loop(runs.config("run", *settings)), rtol=0, atol=5e-4
    )


def test_the_frozen_losses_are_those_of_a_plain_loop(monkeypatch):
    monkeypatch.chdir(FIXTURES / "v1")
    assert_allclose(
        np.loadtxt("losses.txt"), losses_of_a_plain_loop(load_config("run/config.yaml")), atol=1e-5
    )


@pytest.mark.parametrize(
    "settings",
    [
        ("model.kv_heads=1", "model.rope_theta=50", "model.norm_eps=0.01"),
        ("model.tie_embeddings=true",),
        ("model.type=gpt2", "model.norm_eps=0.01", "model.dropout=0.1"),
        ("model.type=gpt2", "model.tie_embeddings=false", "model.ffn_width=16"),
        ("model.type=smollm3", "model.layers=4", "model.rope_theta=50"),
    ],
    ids=["llama", "llama-tied", "gpt2", "gpt2-untied", "smollm3"],
)
def test_an_export_gives_the_loss_that_eval_prints(runs, settings):
    runs.train("run", "backend=torch", "training.max_steps=40", *settings)
    run, out, path = runs.folder / "run", runs.folder / "hf", write_text(runs.folder / "held-out.txt", 75)
    assert cli("export", run, out, "--format", "hf").returncode == 0
    printed = json.loads(cli("eval", run, "--data", path, "--json").stdout)

    model, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    tokenizer = AutoTokenizer.from_pretrained(out)
    ids = tokenizer(path.read_text(), return_tensors="pt").input_ids[0]
    windows = [ids[start : start + 17] for start in range(0, 74, 16)]
    total = sum(
        torch.nn.functional.cross_entropy(model(w[None, :-1]).logits[0], w[1:], reduction="sum").item()
        for w in windows
    )
    assert (printed["loss"], printed["tokens"]) == pytest.approx((total / 74, 74), abs=1e-5)
    greedy = model.generate(**tokenizer("the l", return_tensors="pt"), max_new_tokens=10, do_sample=False)
    assert tokenizer.decode(greedy[0]) == "the l" + "".join(
        generate(run, "the l", max_tokens=10, temperature=0)
    )


def test_an_export_of_the_average_in_bf16(tmp_path):
    export(FIXTURES / "v1" / "run", tmp_path / "hf", format="hf", dtype="bf16", ema=True)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    for name, average in load_weights(FIXTURES / "v1" / "run", ema=True).items():
        assert torch.equal(model.get_parameter(name), torch.from_numpy(average).bfloat16())


def test_experiments_can_be_imported_after_transformers():
    """skops asks every loaded module for names, which must not load Transformers' image processors."""
    imports = "import sys, transformers, unified_trainer_lightning.experiments.stored"
    done = run_python("-c", f"{imports}; print(*sys.modules)")
    assert done.returncode == 0, done.stderr
    assert [name for name in done.stdout.split() if name.startswith("transformers.models.")] == []

"""`parity` passes sound backends, and names the place of a fault that is planted in one."""

import mlx.optimizers
import pytest
import torch
from typer.testing import CliRunner

from unified_trainer.cli import app
from unified_trainer_jax.layers.model import LanguageModel
from unified_trainer_torch import language as torch_language


def parity(runs, *arguments):
    result = CliRunner().invoke(app, ["parity", *runs.arguments("run", "model.layers=3"), *arguments])
    assert not (runs.folder / "run").exists()
    return result.exit_code, result.stdout.splitlines()[-1]


@pytest.mark.parametrize(
    "settings",
    [
        ("model.kv_heads=1", "training.ema_decay=0.9", "training.micro_batch_size=3"),
        ("model.type=gpt2", "model.dropout=0.1", "training.precision=bf16"),
        ("optimizer.name=sgd", "optimizer.momentum=0.9"),
    ],
)
def test_all_four_agree(runs, settings):
    assert parity(runs, *settings) == (0, "The backends agree.")


def test_a_forward_fault(runs, monkeypatch):
    build = LanguageModel.__init__

    def with_a_wrong_epsilon(self, *arguments, **options):
        build(self, *arguments, **options)
        self.block_list()[1].post_attention_layernorm.eps = 1e-4

    monkeypatch.setattr(LanguageModel, "__init__", with_a_wrong_epsilon)
    expected = "torch and jax first differ in the output of block 1 (forward)."
    assert parity(runs, "--backends", "torch,jax") == (1, expected)


def test_a_backward_fault(runs, monkeypatch):
    build = torch_language.build_model

    def with_a_wrong_gradient(*arguments):
        model = build(*arguments)
        model.block_list()[1].mlp.down_proj.register_full_backward_hook(
            lambda _, grads, __: (grads[0] * 1.01,)
        )
        return model

    monkeypatch.setattr(torch_language, "build_model", with_a_wrong_gradient)
    expected = "mlx and torch first differ in the gradient of model.layers.1.mlp.up_proj.weight (backward)."
    assert parity(runs, "--backends", "mlx,torch") == (1, expected)


@pytest.mark.parametrize(
    ("field", "value", "place"),
    [
        ("bias_correction", False, "the update of lm_head.weight"),
        ("weight_decay", 0.0, "the update of lm_head.weight"),
        ("weight_decay", 0.1, "the update of model.norm.weight"),
        ("betas", [0.9, 0.99], "optimizer.exp_avg_sq of lm_head.weight"),
    ],
)
def test_an_optimizer_fault(runs, monkeypatch, field, value, place):
    create = mlx.optimizers.AdamW.__init__

    def with_a_wrong_setting(self, *arguments, **options):
        create(self, *arguments, **options)
        setattr(self, field, value)

    monkeypatch.setattr(mlx.optimizers.AdamW, "__init__", with_a_wrong_setting)
    assert parity(runs, "--backends", "torch,mlx") == (
        1,
        f"torch and mlx first differ in {place} (optimizer).",
    )


def test_a_fault_that_shows_only_over_steps(runs, monkeypatch):
    monkeypatch.setattr(torch.optim.Optimizer, "zero_grad", lambda self: None)
    code, message = parity(runs, "--backends", "mlx,torch")
    assert code == 1
    assert message.startswith("mlx and torch first differ in the loss of step ")

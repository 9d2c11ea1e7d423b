"""A new kind of layer needs only a spec and a native module, and may bring an auxiliary loss."""

import importlib
from dataclasses import dataclass, replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from support import SIZES, inference_recipe, language_engine, lively_weights, random_batch
from unified_trainer.models import specs
from unified_trainer.models.families import LlamaConfig
from unified_trainer.models.forward import Auxiliary


@dataclass(frozen=True)
class PenalizedMLP(specs.MLP):
    """Its auxiliary loss is the sum of the squares of its last bias."""


class Penalized(LlamaConfig):
    def architecture(self):
        plain = super().architecture()
        blocks = [replace(block, ffn=PenalizedMLP(**vars(block.ffn))) for block in plain.blocks]
        return replace(plain, blocks=tuple(blocks))


@pytest.fixture
def penalized_mlp(backend, monkeypatch):
    package = f"unified_trainer_{backend.replace('lightning', 'torch')}"
    importlib.import_module(f"{package}.backend")
    builders = importlib.import_module(f"{package}.layers.model").BUILDERS

    class Module(builders[specs.MLP]):
        def __call__(self, *arguments):
            y, _ = super().__call__(*arguments)
            return y, Auxiliary((self.down_proj.bias[...] ** 2).sum())

    monkeypatch.setitem(builders, PenalizedMLP, Module)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_an_auxiliary_loss_adds_its_gradient_but_not_its_value(backend, penalized_mlp, checkpointing):
    plain, model, batch = (
        LlamaConfig(**SIZES, mlp_bias=True),
        Penalized(**SIZES, mlp_bias=True),
        random_batch(),
    )
    recipe = replace(inference_recipe(model), activation_checkpointing=checkpointing)
    without, engine = language_engine(backend, plain), language_engine(backend, model, recipe)
    assert float(engine.evaluate(batch).mean) == pytest.approx(float(without.evaluate(batch).mean), rel=1e-6)
    expected, weights = without.gradients(batch), lively_weights(model)
    for name, gradient in engine.gradients(batch).items():
        penalty = 2 * weights[name] if name.endswith("down_proj.bias") else np.zeros(())
        assert_allclose(gradient, expected[name] + penalty, atol=1e-5, err_msg=name)

import pytest

jax = pytest.importorskip("jax")

from toys import Toy, batch, draw
from unified_trainer_jax.optimizer import RecipeOptimizer


def test_a_step_is_traced_once_and_donates_its_state(monkeypatch):
    traces, update = [], RecipeOptimizer.update
    monkeypatch.setattr(RecipeOptimizer, "update", lambda *arguments: traces.append(1) or update(*arguments))
    toy = Toy("jax", name="adamw", training={"ema_decay": 0.9, "loss_scale": "dynamic"})
    toy.run(draw(batch(1, 2)))
    before = jax.tree.leaves((toy.engine.tensors, toy.engine.counters))
    toy.run(draw(batch(3, size=2)), draw(batch(4, 5)), rate=lambda step: 0.1 / step)
    assert all(array.is_deleted() for array in before)
    assert len(traces) == 1

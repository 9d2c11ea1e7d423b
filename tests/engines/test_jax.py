import pytest

jax = pytest.importorskip("jax")

import jax.numpy as jnp
import numpy as np

from plain_attention import assert_attends, plain_attention, random_inputs, segments_of
from toys import Toy, batch, draw
from unified_trainer.models.forward import BatchContext
from unified_trainer_jax.layers import dispatch
from unified_trainer_jax.layers.blockwise import attend_to_cache
from unified_trainer_jax.layers.cache import Cache, Placement
from unified_trainer_jax.layers.mask import build_mask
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


def attend_and_differentiate(q, k, v, grad, segments=None, window=None):
    @jax.jit
    def run(q, k, v, grad, segments):
        mask = build_mask(BatchContext({"input_ids": q, "segment_ids": segments}, None), window)
        output, backward = jax.vjp(lambda *qkv: dispatch.attend(*qkv, mask), q, k, v)
        return output, *backward(grad.reshape(output.shape))

    return run(q, k, v, grad, segments)


DOCUMENTS = segments_of([1, 127, 129, 3, 141], [300, 101])


@pytest.mark.parametrize(
    ("length", "segments", "window"),
    [(401, None, None), (401, DOCUMENTS, None), (401, DOCUMENTS, 130), (384, None, 1), (70, DOCUMENTS, 9)],
    ids=["causal", "packed", "packed-window", "window", "dense"],
)
def test_attention_and_its_gradients_are_the_plain_ones(length, segments, window):
    inputs = *random_inputs(2, length, 6, 2, 10), None if segments is None else segments[:, -length:], window
    assert_attends(attend_and_differentiate(*inputs), plain_attention(*inputs))


def test_blocks_skip_what_none_of_their_queries_sees():
    """A block that was visited would spread a NaN, even where its scores are masked."""
    q, k, v, grad = random_inputs(1, 512, 2, 1, 8)
    v[:, :128] = v[:, 384:] = np.nan
    for mask in (segments_of([128, 384]), None), (None, 129):
        output, grad_q, *_ = attend_and_differentiate(q, k, v, grad, *mask)
        assert np.isfinite([output[:, 256:384].sum(), grad_q[:, 256:384].sum()]).all()


@pytest.mark.parametrize("window", [None, 150])
def test_a_long_prompt_goes_on_from_a_cache_in_blocks(window):
    q, k, v, grad = random_inputs(2, 300, 4, 2, 8, past=77)
    left_over = jnp.full((3, 512, 2, 8), jnp.nan)
    arrays = {"keys": left_over.at[1:, :77].set(k[:, :77]), "values": left_over.at[1:, :77].set(v[:, :77])}

    @jax.jit
    def run(arrays, q, k, v):
        cache = Cache(arrays, Placement(jnp.int32(1), jnp.full(2, 77), jnp.full(2, 300)))
        cache.append("keys", k)
        cache.append("values", v)
        return attend_to_cache(q, cache, window, None)

    assert_attends([run(arrays, q, k[:, 77:], v[:, 77:])], plain_attention(q, k, v, grad, None, window))

"""MLX's decoder: the ways of both kinds of device, its copies of matrices, its memory, and training."""

from dataclasses import replace
from functools import partial

import pytest

mx = pytest.importorskip("mlx.core")

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from decoding import all_logits, decoded_logits
from packed_models import packed_twins
from support import MODELS, inference_recipe, language_engine, random_batch
from unified_trainer.data.tokenizing.tokenizer import ByteTokenizer
from unified_trainer.engine.protocol import WEIGHTS, Step, StepBatch
from unified_trainer.generation.batching import BatchGenerator, Request
from unified_trainer.generation.likelihood import Continuation, likelihoods
from unified_trainer.generation.sampling import Draw, Sampler
from unified_trainer.models.families import LlamaConfig
from unified_trainer_mlx import device, frozen, grouped, language, tiles
from unified_trainer_mlx.snapshot import copy_budget

IDS = np.random.RandomState(0).randint(256, size=(3, 30)).astype(np.int32)


def changed(name, **settings):
    return type(MODELS[name]).model_validate(MODELS[name].model_dump() | settings)


def engine_for(model, **settings):
    return language_engine("mlx", model, replace(inference_recipe(model), jit_compile=False, **settings))


def logits_of_unlike_rows(engine):
    """Return the decoder's logits, and a whole pass's. Rows wrap around a window of 5 at different times."""
    decoder, starts, parts = engine.decoder(3), np.array([13, 0, 3], np.int32), []
    decoder.reserve(30)
    for row, first, end in ((0, 0, 2), (0, 2, 4), (0, 4, 7), (2, 0, 3), (0, 7, 13)):
        decoder.prefill(row, first, IDS[row, first:end])
    wanted = starts[:, None] + np.arange(13)
    tokens = np.take_along_axis(IDS, wanted, 1)
    for at, end in ((0, 1), (1, 3), (3, 4), (4, 12), (12, 13)):
        parts.append(decoder.step(starts + at, tokens[:, at:end].copy(), all_logits))
    return np.concatenate(parts, 1), np.take_along_axis(engine.logits(IDS), wanted[..., None], 1)


@pytest.fixture(params=["as on a CPU", "as on a GPU", "without room for copies"])
def path(request, monkeypatch):
    """A CPU has the operations that a GPU has kernels for, so it can take the way of a GPU."""
    if request.param == "as on a GPU":
        monkeypatch.setattr(device, "on_cpu", lambda: False)
        for module in (frozen, grouped):
            monkeypatch.setattr(module, "own_product_options", lambda m, _: getattr(m, "own_options", None))
    elif request.param == "without room for copies":
        monkeypatch.setattr(language, "copy_budget", lambda held, processes: 0)


@pytest.mark.parametrize(
    "name", ["llama-grouped-tied", "smollm3-unlike", "gemma4-all", "qwen3_5_moe-all", "gpt_oss-all", "rwkv7"]
)
def test_narrow_matrices_give_the_logits_of_a_whole_pass_in_fp32(path, name):
    engine = engine_for(MODELS[name].model_copy(update={"frozen_dtype": "bf16", "context_length": 32}))
    assert_allclose(*logits_of_unlike_rows(engine), atol=1e-4)


@pytest.mark.parametrize(("name", "variant"), [("llama", "dora"), ("gpt_oss-all", "lora")])
def test_an_adapter_on_a_packed_base(path, name, variant):
    lora = {"rank": 2, "variant": variant, "dropout": 0.5}
    model = changed(name, pretrained="base", lora=lora, ffn_width=64, context_length=32)
    packed, dense = packed_twins("mlx", model, jit_compile=False)
    assert_allclose(logits_of_unlike_rows(packed)[0], logits_of_unlike_rows(dense)[1], atol=2e-4)


@pytest.mark.parametrize(("precision", "error"), [("bf16", 0.03), ("fp16", 0.004)])
@pytest.mark.parametrize("name", ["gpt2", "qwen3_5_moe-all", "rwkv7"])
def test_a_lower_precision_only_rounds(path, name, precision, error):
    """The errors are a few of the type's steps. The median disregards a token that changes its expert."""
    model = MODELS[name].model_copy(update={"context_length": 32})
    ours, _ = logits_of_unlike_rows(engine_for(model, precision=precision))
    _, exact = logits_of_unlike_rows(engine_for(model))
    assert error / 100 < np.median(np.abs(ours - exact)) < error


@pytest.mark.parametrize("is_narrow", [False, True])
@pytest.mark.parametrize("leading", [(1, 1), (3, 2), (1, 101)], ids=str)
def test_tiles_with_outputs_and_rows_left_over(monkeypatch, is_narrow, leading):
    monkeypatch.setattr(tiles, "has_small_kernels", lambda: is_narrow)
    random = np.random.RandomState(0)
    matrix, x = random.randn(1601, 640), random.randn(*leading, 640)
    y = tiles.Tiles(mx.array(matrix, mx.float32)).multiply(mx.array(x, mx.float32))
    assert_allclose(y, x @ matrix.T, atol=2e-4)


def test_a_log_probability_counts_the_many_unlikely_tokens():
    model = LlamaConfig(layers=1, width=16, heads=2, vocab_size=50_000)
    engine, prompt = engine_for(model), IDS[0, :4].tolist()
    engine.write(WEIGHTS, "model.norm.weight", np.full(16, 5, np.float32))  # A few tokens are likely.
    [score] = likelihoods(engine.decoder, [Continuation(prompt, [7])], None)
    logits = engine.logits(IDS[:1, :4])[0, -1].astype(np.float64)
    assert score.log_probability == pytest.approx(logits[7] - np.logaddexp.reduce(logits), abs=1e-5)


def test_copies_stay_within_the_budget(monkeypatch):
    engine = engine_for(LlamaConfig(layers=4, width=128, heads=2).model_copy(update={"frozen_dtype": "bf16"}))
    monkeypatch.setattr(language, "copy_budget", lambda held, processes: 1 << 20)
    mx.synchronize()
    before, _decoder = mx.get_active_memory(), engine.decoder(1)
    mx.synchronize()
    assert 0.9 < (mx.get_active_memory() - before) / (1 << 20) < 1.01


def test_processes_on_one_device_share_the_budget():
    assert copy_budget(0, 2) == pytest.approx(copy_budget(0, 1) / 2, abs=1)
    assert copy_budget(4 * copy_budget(0, 1), 1) == 0


@pytest.mark.parametrize("window", [None, 2048])
def test_no_call_copies_a_cache_or_attends_to_its_empty_part(window):
    model = changed("smollm3-unlike", sliding_window=window, nope_layers=[0, 1], context_length=8192)
    decoder, starts = engine_for(model).decoder(16), np.arange(16, dtype=np.int32) % 4
    before = mx.get_active_memory()
    decoder.reserve(8192)
    mx.synchronize()
    reserved, one_array = mx.get_active_memory(), 16 * (window or 8192) * model.kv_heads * model.head_size * 4
    assert reserved - before == pytest.approx(2 * model.layers * one_array, rel=0.01)
    mx.reset_peak_memory()
    decoder.prefill(1, 0, IDS[0, :3])
    decoder.load(2, decoder.save(1, 3))
    for at in range(3):
        decoder.step(starts + at, np.ones((16, 1), np.int32), all_logits)
    assert mx.get_peak_memory() - reserved < one_array / 4


def test_memory_stays_level_over_prompts_of_many_lengths(request):
    # A GPU's buffer cache may take all its memory, where a CPU's stops at 32 MiB.
    request.addfinalizer(partial(mx.set_cache_limit, mx.set_cache_limit(1 << 30)))
    engine = engine_for(LlamaConfig(layers=2, width=16, heads=2, context_length=512))
    lengths = np.random.RandomState(0).permutation(np.arange(100, 500, 4))
    requests = (Request([length % 256] * length, 2) for length in lengths.tolist())
    generator = BatchGenerator(engine.decoder, Draw(Sampler(), 256), ByteTokenizer.pieces, 512, 4)
    used = [mx.get_active_memory() + mx.get_cache_memory() for _ in generator.complete(requests)]
    assert max(used[30:]) < 1.5 * max(used[:30])


@pytest.mark.parametrize("jit_compile", [False, True])
def test_decoding_between_steps_sees_their_weights_and_changes_no_bit(jit_compile):
    model, batch, runs = changed("llama", dropout=0.2), random_batch(), []
    for decodes in (False, True):
        recipe = replace(inference_recipe(model), jit_compile=jit_compile, dropout=True)
        engine = language_engine("mlx", model, recipe)
        for number in (1, 2, 3):
            engine.step(Step(number, StepBatch([batch], batch["labels"].size), 0.05, [number]))
            if decodes:
                state = np.array(mx.random.state[0])
                assert_allclose(
                    decoded_logits(engine, IDS[:, :9], 7), engine.logits(IDS[:, :9])[:, 7:], atol=1e-4
                )
                assert_array_equal(mx.random.state[0], state)
        runs.append({name: engine.read(WEIGHTS, name).tobytes() for name in engine.layouts()[WEIGHTS].stored})
    assert runs[0] == runs[1]

"""torch's decoder on each of its paths, with adapters, in half precision, and in the middle of training."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from numpy.testing import assert_allclose

from decoding import all_logits
from support import MODELS, random_batch
from torch_ranks import (
    LLAMA,
    PACKED,
    first_of_two_fake_groups,
    lively_engine,
    sample,
    step_of,
    train_and_decode,
)
from unified_trainer.models.lora import LoraConfig
from unified_trainer.utils.platform import FAST_MATMUL_ENV, cxx_compiler
from unified_trainer_torch import device
from unified_trainer_torch.decoding.readout import read_out
from unified_trainer_torch.kernels import generation
from unified_trainer_torch.layers import dispatch

IDS = random_batch(3, 80)["input_ids"]
LONG = {"context_length": 80}


def wide(name, **settings):
    """A model whose heads the kernel takes."""
    model = MODELS[name]
    settings |= {"width": 64} | ({} if name == "rwkv7" else LONG)
    return type(model).model_validate(model.model_dump(exclude_unset=True) | settings)


def decoded_and_whole(engine):
    """The logits of two steps of rows with unlike lengths, and those of a pass without a cache."""
    decoder, starts = engine.decoder(4), np.array([73, 0, 20], np.int32)
    decoder.reserve(80)
    for row, start in enumerate(starts):
        decoder.load(row, None)
        for first, end in ((0, 3), (3, start)) if start else ():
            decoder.prefill(row, first, IDS[row, first:end])
    rows, wanted = np.arange(3)[:, None], starts[:, None] + np.arange(3)
    tokens = IDS[rows, wanted]
    parts = [decoder.step(starts + at, tokens[:, at:end].copy(), all_logits) for at, end in ((0, 2), (2, 3))]
    return np.concatenate(parts, 1), engine.logits(IDS)[rows, wanted]


@pytest.mark.parametrize("path", ["kernels", "plain", "efficient"])
@pytest.mark.parametrize("name", ["gpt2", "smollm3-unlike", "gemma4-all", "qwen3_5_moe-all", "gpt_oss-all"])
def test_each_path_gives_the_logits_of_a_whole_pass(monkeypatch, name, path):
    if path == "kernels" and not cxx_compiler():
        pytest.skip("needs a C++ compiler")
    called, library = set(), generation._library()

    def recorded(function, **fields):
        called.add(function)
        library(function, **fields)

    monkeypatch.setattr(generation, "_library", lambda: recorded)
    monkeypatch.setenv(FAST_MATMUL_ENV, str(int(path == "kernels")))
    if path == "efficient":
        monkeypatch.setattr(dispatch, "best_kernel", lambda *_: path)
    assert_allclose(*decoded_and_whole(lively_engine(wide(name))), atol=2e-4)
    assert called >= {"stored_product", "cached_attention"} if path == "kernels" else not called


def adapted(name, dtype, **lora):
    return wide(name, pretrained="base", frozen_dtype=dtype, lora=LoraConfig(rank=3, dropout=0.5, **lora))


ADAPTED = {
    "LoRA and biases": adapted("gpt2", "fp16"),
    "an untied head": adapted("llama", "bf16", train_tokens=(5, 9)),
    "packed DoRA": PACKED["llama"].model_copy(update=LONG),
    "packed experts": PACKED["experts"].model_copy(update=LONG),
}


@pytest.mark.parametrize("has_kernels", ["1", "0"], ids=["kernels", "plain"])
@pytest.mark.parametrize("name", ADAPTED)
def test_adapters_decode_as_they_compute_a_whole_pass(monkeypatch, name, has_kernels):
    monkeypatch.setenv(FAST_MATMUL_ENV, has_kernels)
    found, expected = decoded_and_whole(lively_engine(ADAPTED[name]))
    assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("name", "precision"), [("smollm3-unlike", "bf16"), ("smollm3-unlike", "fp16"), ("rwkv7", "bf16")]
)
def test_half_precision_is_as_near_to_fp32_as_in_a_whole_pass(name, precision):
    exact, _ = decoded_and_whole(lively_engine(wide(name)))
    found, whole = decoded_and_whole(lively_engine(wide(name), precision=precision))
    assert 0.1 < np.linalg.norm(found - exact) / np.linalg.norm(whole - exact) < 2


def test_a_large_vocabulary_is_filtered_as_by_topk():
    logits = torch.randn(3, 1, 1000, generator=torch.Generator().manual_seed(0))
    found = read_out(lambda ops, x: ops.largest(x, 700), logits)
    assert np.array_equal(found, logits.topk(700).values)


@pytest.mark.parametrize("name", ["llama", "rwkv7", "gemma4-all"])
def test_decoding_between_steps_sees_their_weights_and_changes_no_bit(name):
    model, step = MODELS[name].model_copy(update={"dropout": 0.2}), step_of(random_batch())
    first, second = (lively_engine(model, activation_checkpointing=True) for _ in range(2))
    trained, samples = train_and_decode(first, step, True)
    assert trained == train_and_decode(second, step, False)[0]
    assert not np.allclose(samples[1], samples[2], atol=1e-3)

    def state():
        return torch.get_rng_state().tolist(), [(x.training, list(vars(x))) for x in first.model.modules()]

    before, last = state(), sample(first)
    assert state() == before and first.model.training
    assert_allclose(last, second.logits(random_batch(2, 6)["input_ids"])[:, 4:], atol=1e-4)


def test_decoding_compiles_nothing_and_leaves_the_compiled_blocks_valid(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(device, "_trial_failure", lambda _: None)
    engine = lively_engine(LLAMA.model_copy(update={"layers": 1}), jit_compile=True)
    compiled, step = [], step_of(random_batch())
    with torch.compiler.set_stance(force_backend=lambda graph, _: compiled.append(graph) or graph):
        engine.step(step)
        count = len(compiled)
        train_and_decode(engine, step, True)
    assert len(compiled) == count > 0


def test_a_sharded_engine_trains_the_same_and_is_sharded_again_after_decoding():
    with first_of_two_fake_groups() as assignment:
        first, second, step = (
            lively_engine(LLAMA, assignment),
            lively_engine(LLAMA, assignment),
            step_of(random_batch()),
        )
        assert train_and_decode(first, step, True)[0] == train_and_decode(second, step, False)[0]
        sample(first)
        assert all(hasattr(x, "placements") for x in first.model.parameters() if x.ndim == 2)

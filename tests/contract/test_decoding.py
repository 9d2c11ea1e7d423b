"""Batched decoding gives what whole passes over each sequence give, for every kind of layer."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from decoding import NUMPY, all_logits
from support import EVERY_LAYER, MODELS, cross_entropy, language_engine
from unified_trainer.data.tokenizing.tokenizer import ByteTokenizer
from unified_trainer.generation.batching import BatchGenerator, Request
from unified_trainer.generation.likelihood import Continuation, likelihoods
from unified_trainer.generation.sampling import Draw, Sampler

CONTEXT = 80
"""More than a cache's first capacity."""
IDS = np.random.RandomState(0).randint(256, size=(4, CONTEXT)).astype(np.int32)
PREFIX = IDS[0, :9].tolist()
PROMPTS = [[*PREFIX, 1], [*PREFIX, *IDS[1, :9].tolist()], [*PREFIX, 1], [7], IDS[2, :18].tolist()]
LIMITS = [3, 12, 7, 2, 9]
"""With three rows, some give way to a waiting prompt, and one moves into a gap."""


@pytest.fixture(scope="module")
def engines(backend):
    built = {}

    def engine(name):
        if name not in built:
            built[name] = language_engine(
                backend, MODELS[name].model_copy(update={"context_length": CONTEXT})
            )
        return built[name]

    return engine


def whole_logits(engine, sequences):
    """Each sequence's logits, from one pass without a cache. It has one shape, so it compiles once."""
    padded = np.zeros((len(PROMPTS), CONTEXT), np.int32)
    for row, sequence in zip(padded, sequences, strict=False):
        row[: len(sequence)] = sequence
    return [logits[: len(one)] for logits, one in zip(engine.logits(padded), sequences, strict=False)]


def completions(engine, draw, requests, batch_size=3, context=CONTEXT):
    generator = BatchGenerator(engine.decoder, draw, ByteTokenizer.pieces, context, batch_size)
    return [completion.tokens for completion in generator.complete(requests)]


@pytest.mark.parametrize("name", EVERY_LAYER)
def test_greedy_tokens_are_the_likeliest_of_a_whole_pass(engines, name):
    engine = engines(name)
    sampled = completions(engine, Draw(Sampler(), 256), map(Request, PROMPTS, LIMITS))
    assert list(map(len, sampled)) == LIMITS
    passes = whole_logits(engine, [prompt + tokens for prompt, tokens in zip(PROMPTS, sampled, strict=True)])
    for prompt, tokens, logits in zip(PROMPTS, sampled, passes, strict=True):
        assert logits[len(prompt) - 1 : -1].argmax(-1).tolist() == tokens


@pytest.mark.parametrize("name", EVERY_LAYER)
def test_rows_of_unlike_lengths_keep_their_states_as_the_cache_grows(engines, name):
    engine, starts = engines(name), np.array([64, 0, 17], np.int32)
    decoder = engine.decoder(3)
    decoder.reserve(64)
    decoder.load(1, None)
    decoder.prefill(1, 0, IDS[2, :9])
    saved = decoder.save(1, 9)
    decoder.load(0, None)
    decoder.prefill(0, 0, IDS[0, :64])
    decoder.reserve(CONTEXT)
    decoder.load(1, None)
    decoder.load(2, saved)
    decoder.prefill(2, 9, IDS[2, 9:17])
    wanted = starts[:, None] + np.arange(5)
    tokens = np.take_along_axis(IDS[:3], wanted, 1)
    parts = [decoder.step(starts + at, tokens[:, at:end].copy(), all_logits) for at, end in ((0, 4), (4, 5))]
    expected = np.take_along_axis(np.stack(whole_logits(engine, IDS[:3])), wanted[..., None], 1)
    assert_allclose(np.concatenate(parts, 1), expected, atol=1e-4)


@pytest.mark.parametrize("sampler", [Sampler(0.9), Sampler(1.5, top_k=20, top_p=0.8)])
def test_a_sample_follows_from_its_seed_as_in_numpy(engines, sampler):
    engine, draw = engines("llama"), Draw(sampler, 250)
    requests = [Request(*pair, seed=seed) for seed, pair in enumerate(zip(PROMPTS, LIMITS, strict=True))]
    sampled = completions(engine, draw, requests)
    assert sampled == completions(engine, draw, requests, batch_size=1)
    passes = whole_logits(engine, [prompt + tokens for prompt, tokens in zip(PROMPTS, sampled, strict=True)])
    for request, tokens, logits in zip(requests, sampled, passes, strict=True):
        bits = np.random.Philox(key=request.seed)
        noise = np.stack([draw.noise(bits) for _ in tokens])
        assert draw(NUMPY, logits[len(request.prompt) - 1 : -1, None], noise).tolist() == tokens


@pytest.mark.parametrize("name", ["gpt2", "rwkv7"])
def test_likelihoods_are_those_of_a_whole_pass(engines, name):
    engine = engines(name)
    [greedy] = completions(engine, Draw(Sampler(), 256), [Request(PREFIX, 3)])
    pairs = [(PREFIX, [5]), (PREFIX, greedy), (IDS[1, :77], IDS[1, 77:]), ([3], IDS[2, :11]), (PREFIX, [])]
    pairs = [Continuation(list(prompt), list(tokens)) for prompt, tokens in pairs]
    scores = list(likelihoods(engine.decoder, pairs, CONTEXT, batch_size=4))
    passes = whole_logits(engine, [prompt + tokens for prompt, tokens in pairs])
    expected = [
        -cross_entropy(logits[None, len(prompt) - 1 : -1], np.array([tokens], int)).sum()
        for (prompt, tokens), logits in zip(pairs, passes, strict=True)
    ]
    assert_allclose([score.log_probability for score in scores], expected, atol=2e-4)
    assert [score.is_greedy for score in scores] == [False, True, False, False, True]


def test_greedy_sampling_goes_on_past_the_context(engines):
    engine = engines("gpt2")
    tokens = [1, 2, 3, *completions(engine, Draw(Sampler(), 256), [Request([1, 2, 3], 16)], context=16)[0]]
    assert len(tokens) == 19
    # The 17th token overfills the context, which then starts again from the last 8.
    before, after = whole_logits(engine, [tokens[:16], tokens[9:18]])
    assert [*before.argmax(-1)[2:], *after.argmax(-1)[7:]] == tokens[3:]

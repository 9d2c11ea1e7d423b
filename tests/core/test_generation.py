"""The scheduling of rows, and where a sample's text ends. The model is a sum of the tokens so far."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from decoding import NUMPY
from unified_trainer.data.tokenizing.tokenizer import ByteTokenizer
from unified_trainer.generation.batching import BatchGenerator, NotFiniteError, Request
from unified_trainer.generation.likelihood import Continuation, likelihoods
from unified_trainer.generation.sampling import Draw, Sampler
from unified_trainer.generation.stops import Ending, TextStream


def next_token(tokens):
    return sum((at + 1) * token for at, token in enumerate(tokens)) % 16


class Summing:
    """A decoder that holds each row's tokens, checks what it is told of them, and counts its work."""

    def __init__(self, poison=0.0):
        self.computed, self.steps, self.poison = 0, 0, poison

    def __call__(self, rows):
        self.rows, self.capacity = [None] * rows, 0
        return self

    def reserve(self, length):
        self.capacity = max(self.capacity, length)

    def save(self, row, length):
        assert len(self.rows[row]) == length
        return self.rows[row]

    def load(self, row, state):
        self.rows[row] = state or ()

    def prefill(self, row, start, tokens):
        assert len(self.rows[row]) == start <= self.capacity - len(tokens)
        self.rows[row] += tuple(tokens.tolist())
        self.computed += len(tokens)

    def step(self, starts, tokens, readout, *arrays):
        self.steps += 1
        self.rows[len(starts) :] = [None] * (len(self.rows) - len(starts))
        logits = np.full((*tokens.shape, 16), self.poison, np.float32)
        for row, at in np.ndindex(tokens.shape):
            self.prefill(row, starts[row] + at, tokens[row, at : at + 1])
            logits[row, at, next_token(self.rows[row])] += 1
        return readout(NUMPY, logits, *arrays)


def generator(decoder, batch_size, sampler=Sampler()):  # noqa: B008
    return BatchGenerator(decoder, Draw(sampler, 16), ByteTokenizer.pieces, None, batch_size)


def alone(request):
    tokens = []
    while len(tokens) < request.max_tokens and 0 not in tokens:
        tokens.append(next_token([*request.prompt, *tokens]))
    return tokens


PROMPTS = st.builds(
    lambda first, second, rest: [*[first] * 9, *[second] * 9, *rest][: 1 + 7 * len(rest)],
    st.integers(1, 2),
    st.integers(1, 2),
    st.lists(st.integers(1, 15), max_size=4),
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.builds(Request, PROMPTS, st.integers(1, 9), st.just(Ending({0})), st.just(0))),
    st.integers(1, 5),
)
def test_each_sample_is_that_of_its_prompt_alone(requests, batch_size):
    completions = list(generator(Summing(), batch_size).complete(requests))
    assert [one.tokens for one in completions] == list(map(alone, requests))
    assert [one.is_cut_off for one in completions] == [0 not in one.tokens for one in completions]


def test_no_token_is_computed_twice_and_no_row_waits():
    system, decoder = [1] * 20, Summing()
    questions = [[*system, *[question] * 11] for question in range(2, 8)]
    limits = itertools.cycle([2, 10, 3, 5])
    requests = [Request(prompt, next(limits)) for prompt in questions for _ in range(4)]
    list(generator(decoder, 5).complete(requests))
    sampled = sum(request.max_tokens for request in requests)
    assert decoder.computed == len(system) + 10 * len(questions) + sampled
    assert decoder.steps < sampled / 5 + 10  # Batches that wait for their longest row would take 50.


def test_the_choices_of_a_question_compute_it_once():
    decoder, prompt = Summing(), list(range(1, 13))
    best = next_token(prompt)
    scores = list(likelihoods(decoder, [Continuation(prompt, [token]) for token in range(16)], None, 5))
    assert decoder.computed == 11 + 16
    assert [score.is_greedy for score in scores] == [token == best for token in range(16)]
    assert scores[best].log_probability == pytest.approx(1 - np.log(np.e + 15))


def test_only_a_few_prompts_are_read_ahead():
    read = itertools.count()
    completions = generator(Summing(), 4).complete(Request([1, at % 16], 3) for at in read)
    assert len(list(itertools.islice(completions, 500))) == 500
    assert next(read) < 550


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("sampler", [Sampler(), Sampler(1, top_k=3, top_p=0.5)])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_logits_that_are_no_numbers_are_refused(poison, sampler):
    with pytest.raises(NotFiniteError):
        list(generator(Summing(poison), 1, sampler).complete([Request([1], 1)]))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text("aé#\n", max_size=12), st.text("aé#\n", min_size=1, max_size=3), st.integers(1, 4))
def test_a_text_ends_before_its_stop_however_its_bytes_come(text, stop, size):
    stream, data, parts = TextStream(Ending(strings=[stop])), text.encode(), []
    for at in range(0, len(data), size):
        if not stream.has_stopped:
            parts.append(stream.add(data[at : at + size], is_last=at + size >= len(data)))
    assert ("".join(parts), stream.has_stopped) == (text.partition(stop)[0], stop in text)

"""Made-up pairs and groups, and what the objectives should make of them. They import no framework."""

import numpy as np

from unified_trainer.data.packing.bins import Segment, collate_rows
from unified_trainer.engine.protocol import NO_TARGET


def replies_to(prompt_length, *lengths, seed=0):
    """Random replies of these lengths, each after the same prompt."""
    random = np.random.RandomState(seed)
    prompt = random.randint(256, size=prompt_length)
    sequences = (np.append(prompt, random.randint(256, size=length)) for length in lengths)
    return [Segment(tokens, np.arange(len(tokens)) >= prompt_length) for tokens in sequences]


def alone(reply, width=16):
    """One reply as an ordinary batch, which gets the next-token loss."""
    return collate_rows([[reply]], 1, width, isolated=False)


def log_softmax(logits):
    logits = logits.astype(np.float64)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def log_probs_of(engine, reply, temperature=1.0):
    """The log-probability of each target, from the engine's plain logits."""
    batch = alone(reply)
    has_target = batch["labels"] != NO_TARGET
    log_probs = log_softmax(engine.logits(batch["input_ids"])[has_target] / temperature)
    return log_probs[np.arange(len(log_probs)), batch["labels"][has_target]]


def combined_gradients(engine, replies, factors):
    """The gradient of the sum of factor x each reply's log-probability, through the next-token loss."""
    total = {}
    for reply, factor in zip(replies, factors, strict=True):
        for name, gradient in engine.gradients(alone(reply)).items():
            total[name] = total.get(name, 0) - factor * reply.trained.sum() * gradient.astype(np.float64)
    return total


def assert_same_gradients(found, expected, tolerance=1e-4):
    largest = max(np.abs(gradient).max() for gradient in expected.values())
    assert found.keys() == expected.keys() and largest > 1e-4
    for name, gradient in expected.items():
        np.testing.assert_allclose(found[name], gradient, rtol=0, atol=tolerance * largest, err_msg=name)

"""Attention and its gradients in NumPy's float64, and packed rows to try a backend's attention on."""

import numpy as np


def segments_of(*rows):
    """Return segment ids, from the lengths of each row's documents."""
    return np.stack([np.repeat(np.arange(1, len(row) + 1, dtype=np.int32), row) for row in rows])


def packed_batch(length, document=300, rows=1):
    indices = np.tile(np.arange(length, dtype=np.int32), (rows, 1))
    tokens = np.random.RandomState(0).randint(256, size=(2, rows, length)).astype(np.int32)
    documents = {"position_ids": indices % document, "segment_ids": indices // document + 1}
    return {"input_ids": tokens[0], "labels": tokens[1], **documents}


def random_inputs(rows, length, heads, kv_heads, size, past=0):
    """Return q, k, v and the output's gradient, as [rows, tokens, heads, head size]."""
    random = np.random.RandomState(0)
    queries, keys = (rows, length, heads, size), (rows, past + length, kv_heads, size)
    return [random.normal(size=shape).astype(np.float32) for shape in (queries, keys, keys, queries)]


def plain_attention(q, k, v, grad, segments=None, window=None):
    """Return the output, and the gradients of q, k and v. The segment -1 is seen by its whole row."""
    q, k, v, grad = (np.asarray(x, np.float64) for x in (q, k, v, grad))
    output, grad_q, grad_k, grad_v = map(np.zeros_like, (q, q, k, v))
    behind = (np.arange(k.shape[1])[:, None] - np.arange(k.shape[1]))[-q.shape[1] :]
    scale, group = q.shape[3] ** -0.5, q.shape[2] // k.shape[2]
    for row, head in np.ndindex(len(q), q.shape[2]):
        seen = (behind >= 0) & (behind < (window or np.inf))
        if segments is not None:
            seen &= (segments[row, :, None] == segments[row]) | (segments[row] == -1)
        own, shared = np.s_[row, :, head], np.s_[row, :, head // group]
        probs = np.exp(q[own] @ k[shared].T * scale) * seen
        probs /= probs.sum(1, keepdims=True)
        grad_probs = grad[own] @ v[shared].T
        grad_scores = probs * (grad_probs - (probs * grad_probs).sum(1, keepdims=True)) * scale
        output[own], grad_q[own] = probs @ v[shared], grad_scores @ k[shared]
        grad_k[shared] += grad_scores.T @ q[own]
        grad_v[shared] += probs.T @ grad[own]
    return output, grad_q, grad_k, grad_v


def assert_attends(results, expected, tolerance=2e-5):
    """Compare with `plain_attention`. The tolerance is that of fp32 sums over a few hundred tokens."""
    for name, result, value in zip(("output", "q", "k", "v"), results, expected, strict=False):
        result = np.asarray(result, np.float64).reshape(value.shape)
        np.testing.assert_allclose(result, value, rtol=tolerance, atol=tolerance, err_msg=name)

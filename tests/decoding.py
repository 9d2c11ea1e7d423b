"""Gets logits through an engine's decoder."""

import numpy as np

from unified_trainer.engine.decoder import ArrayOps

NUMPY = ArrayOps(np, lambda x, k: -np.sort(-x)[..., :k], lambda x, at: np.take_along_axis(x, at, -1))


def all_logits(ops, logits):
    return logits


def decoded_logits(engine, ids, prefilled):
    """The logits of rows from token `prefilled` on, a token at a time. What comes before is prefilled."""
    ids, decoder = np.asarray(ids, np.int32), engine.decoder(len(ids))
    decoder.reserve(ids.shape[1])
    for row, tokens in enumerate(ids):
        decoder.load(row, None)
        if prefilled:
            decoder.prefill(row, 0, tokens[:prefilled].copy())
    steps = (
        decoder.step(np.full(len(ids), at, np.int32), ids[:, at, None].copy(), all_logits)
        for at in range(prefilled, ids.shape[1])
    )
    return np.concatenate(list(steps), 1)

"""Decodes with a case's trained model, for comparison with its reference."""

from typing import Any

import numpy as np

from unified_trainer.config.schema import RunConfig
from unified_trainer.engine.decoder import ArrayOps
from unified_trainer.engine.protocol import Array
from unified_trainer.generation.sampling import Draw, Sampler
from unified_trainer.jobs.model_loading import load_engine
from unified_trainer.model_io.loading import open_model

_IDS = 256
_STARTS = np.array([64, 8, 0], np.int32)
"""The tokens in each row before its steps. The first row is past every window, and outgrows its cache."""
_DRAW = Draw(Sampler(0.8, top_k=100, top_p=0.9), _IDS)


def decode(config: RunConfig) -> dict[str, Array]:
    """Return the logits of rows of unlike lengths, and the tokens that are drawn from some given logits."""
    saved, precision = open_model(config.output_dir), config.training.resolved_precision
    decoder = load_engine(saved, config.backend, ema=False, precision=precision).decoder(len(_STARTS))
    random = np.random.RandomState(0)
    prompt = random.randint(_IDS, size=_STARTS[0]).astype(np.int32)
    first, second, third = random.randint(_IDS, size=(3, len(_STARTS), 1)).astype(np.int32)
    shared = int(_STARTS[1])
    decoder.reserve(len(prompt))
    decoder.load(0, None)
    decoder.prefill(0, 0, prompt[:shared])
    decoder.load(1, decoder.save(0, shared))
    decoder.prefill(0, shared, prompt[shared:])
    decoder.load(2, None)
    decoder.reserve(len(prompt) + 3)
    logits = [decoder.step(_STARTS + at, tokens, _all_logits) for at, tokens in enumerate((first, second))]
    given = random.normal(size=(len(_STARTS), 1, _IDS)).astype(np.float32)
    noise = np.stack([_DRAW.noise(np.random.Philox(key=row)) for row in range(len(_STARTS))])
    drawn = decoder.step(_STARTS + 2, third, _draw_from_given, given, noise)
    return {"the decoded logits": np.stack(logits), "the sampled tokens": np.eye(_IDS)[drawn]}


def _all_logits(ops: ArrayOps, logits: Any) -> Any:
    return logits


def _draw_from_given(ops: ArrayOps, logits: Any, given: Any, noise: Any) -> Any:
    """Draw from logits that are the same on every device, so that no rounding decides a near tie."""
    return _DRAW(ops, given, noise)

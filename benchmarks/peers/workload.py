"""The work of `examples/llama.yaml`, for the peers. A peer is run as `PEER TEXT STEPS PRECISION`."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from unified_trainer.utils.allocator import tune_malloc

LAYERS, WIDTH, HEADS, FFN, VOCAB = 4, 256, 4, 704, 256
BATCH, SEQ_LEN = 16, 128
RATE, DECAY, WARMUP, CLIP = 1e-3, 0.1, 20, 1.0
LOG_INTERVAL = 10

TEXT, STEPS, PRECISION = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]

tune_malloc()  # The allocator settings of our command line, so that they give us no edge.


def windows() -> np.ndarray:
    """All rows of `SEQ_LEN + 1` tokens, in memory."""
    tokens = np.fromfile(TEXT, np.uint8).astype(np.int32)
    return np.lib.stride_tricks.sliding_window_view(tokens, SEQ_LEN + 1)[::SEQ_LEN].copy()


def batches() -> Iterator[tuple[int, np.ndarray]]:
    rows, random = windows(), np.random.default_rng(0)
    for step in range(1, STEPS + 1):
        yield step, rows[random.integers(len(rows), size=BATCH)]


class Meter:
    """Prints the loss and the tokens per second since the last report."""

    def __init__(self) -> None:
        self._since = time.perf_counter()

    def report(self, loss: float) -> None:
        now = time.perf_counter()
        print("window", loss, LOG_INTERVAL * BATCH * SEQ_LEN / (now - self._since), flush=True)
        self._since = now

"""The workload of `trainers.py`: an MLP of 64, 128, 128 and 10 with Adam and clipping, on NumPy batches of
32."""

import json
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).resolve().parent.parent))

from report import interleave

SIZES = ((64, 128), (128, 128), (128, 10))
STEPS, ROWS, RATE, MAX_NORM, LOG_INTERVAL = 1000, 32, 1e-3, 1.0, 10

_random = np.random.default_rng(0)
X, Y = _random.normal(size=(STEPS * ROWS, 64)).astype(np.float32), _random.integers(10, size=STEPS * ROWS)
BATCHES = list(zip(np.split(X, STEPS), np.split(Y, STEPS), strict=True))


def race(epochs: Mapping[str, Callable[[], object]]) -> None:
    """Each function trains one more epoch. The first call, which compiles, does not count."""

    def timed(epoch: Callable[[], object]) -> Callable[[], float]:
        def rate() -> float:
            start = time.perf_counter()
            epoch()
            return STEPS / (time.perf_counter() - start)

        epoch()
        return rate

    report({name: timed(epoch) for name, epoch in epochs.items()})


def report(contenders: Mapping[str, Callable[[], float]]) -> None:
    print(json.dumps(interleave(contenders, int(sys.argv[1]))))

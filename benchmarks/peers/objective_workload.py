"""The work of `objectives.py`, for both sides. A side is run as `SIDE dpo|grpo DATA MAX_TOKENS OPTIONS`."""

import json
import sys
from pathlib import Path
from typing import Any

from unified_trainer.utils.allocator import tune_gc, tune_malloc

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, ALPHA, RATE = 8, 16, 1e-5
GROUP = 8

KIND, DATA, MAX_TOKENS = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
RECORDS = [json.loads(line) for line in DATA.read_text().splitlines()]
OPTIONS = json.loads(sys.argv[4])

tune_malloc()  # The settings of our command line, so that they give us no edge.
tune_gc()


def place(completions: list[Any], **_: Any) -> list[float]:
    """Reward a completion by its place in the group, so that none has the advantage 0."""
    return [float(index) for index in range(len(completions))]


def print_result(step_ends: list[float], reference_seconds: float, tokens: float) -> None:
    """Print the seconds of the second step with the reference's pass, and the tokens that it sampled."""
    first, second = step_ends
    print("result", second - first + reference_seconds, round(tokens))

"""What the cases of DPO, distillation and GRPO add to a run: their data, their settings, and GRPO's draws."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from unified_trainer.data.packing.bins import Segment
from unified_trainer.engine.protocol import Array, Batch
from unified_trainer.generation.sampling import Draw
from unified_trainer.jobs.self_check.cases import Case
from unified_trainer.objectives import replies
from unified_trainer.objectives.groups import GroupFeed

PAIRS, TEACHER = "pairs.jsonl", "teacher"
"""Names in the folder of the inputs. GRPO takes the prompts of the pairs."""
_GROUP, _MAX_TOKENS = 4, 12
_STOPS = list("ABCDEFGHIJ")
"""Stop texts that end about half of the completions early."""


def settings(folder: Path) -> dict[str, dict[str, Any]]:
    """Return the `objective` section of each type.

    Each `beta` multiplies the rounding of log-probabilities. Larger ones would bring bf16 to its limits.
    """
    sampling = {"num_generations": _GROUP, "max_tokens": _MAX_TOKENS, "stop": _STOPS, "temperature": 1.25}
    return {
        "dpo": {"beta": 0.02},
        "distill": {"teacher": folder / TEACHER, "temperature": 2, "next_token_weight": 0.1},
        "grpo": {"rewards": f"{__name__}:mean_id", "beta": 0.3, **sampling},
    }


def mean_id(completion_ids: Sequence[Sequence[int]]) -> list[float]:
    """Return a reward that differs between the completions of a group."""
    return [float(np.mean(ids)) for ids in completion_ids]


@contextmanager
def made_comparable(case: Case) -> Iterator[None]:
    """Give GRPO the same completions on any device, and in an unpacked case each reply its own prompt."""
    with ExitStack() as stack:
        if case.objective == "grpo":
            stack.enter_context(patch.object(Draw, "noise", _deciding_noise))
        if not case.packed:
            stack.enter_context(patch.object(replies, "share_prefixes", lambda batch, shortest: batch))
        yield


def _deciding_noise(draw: Draw, bits: np.random.Philox) -> Array:
    """Return noise with which one ASCII token wins the race, whatever the logits. So there is no near tie."""
    group, member = divmod(int(bits.random_raw()) % 128, draw._group_size)
    noise = np.zeros(draw._groups + draw._group_size, np.float32)
    noise[[group, draw._groups + member]] = 1
    return noise


def longest_group(feed: GroupFeed) -> Batch:
    """Return a batch with the layout of the longest group, without sampling."""
    start = max(len(question.prompt.tokens) for question in feed.questions)
    reply = Segment(np.zeros(start + _MAX_TOKENS, np.int32), np.arange(start + _MAX_TOKENS) >= start)
    return next(feed.batcher.batches([replies.Row([reply] * _GROUP)]))

"""Shows how the answer to each prompt changed over a run, with the runs side by side, and GRPO's samples."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from unified_trainer.report.markup import Html, tag
from unified_trainer.report.reading import Answer, Rollout, RunLog
from unified_trainer.utils.terminal import escaped

STYLE = """\
blockquote, dd { white-space: pre-wrap; overflow-wrap: anywhere; max-height: 14.5em; overflow-y: auto }
blockquote { margin: 1.6em 0 .6em; padding: .4em .8em; background: #f1f3f5; font-weight: 600 }
blockquote + section { grid-template-columns: repeat(auto-fit, minmax(min(100%, 280px), 1fr)) }
article { min-width: 0; overflow-wrap: anywhere } dl { margin: .4em 0 }
dt, dd i, article summary { color: #666; font-size: 13px } article summary { cursor: pointer }
dd { margin: 0; padding-left: .7em; border-left: 2px solid #ddd } article details dl { margin-left: 1em }
"""
_SHOWN = 5
"""The answers of a run that are not folded away. The first and the last are among them."""
_STEPS_SHOWN = 8


class _Stretch(NamedTuple):
    """Consecutive evaluations that gave the same answer."""

    first: int
    last: int
    answer: Answer


def samples_section(runs: Sequence[tuple[Html, RunLog]]) -> Iterator[Html]:
    """Yield the section for these runs, each with its label."""
    if prompts := dict.fromkeys(prompt for _, run in runs for prompt in run.samples):
        yield tag("h2", "Samples")
    for prompt in prompts:
        columns = [
            tag("article", label if len(runs) > 1 else "", *_history(run.samples[prompt]))
            for label, run in runs
            if prompt in run.samples
        ]
        yield tag("blockquote", escaped(prompt))
        yield tag("section", *columns) if len(columns) > 1 else columns[0]


def rollouts_section(runs: Sequence[tuple[Html, RunLog]]) -> Iterator[Html]:
    """Yield completions that GRPO trained on, from a few steps all over each run."""
    for label, run in runs:
        by_step = [list(group) for _, group in itertools.groupby(run.rollouts, lambda one: one.step)]
        if by_step:
            yield tag("h2", "Completions in training", *([": ", label] if len(runs) > 1 else []))
            yield tag("p", "The best and the worst completion of one prompt.")
        for index in _spread(len(by_step), _STEPS_SHOWN):
            yield tag("blockquote", escaped(by_step[index][0].prompt))
            yield tag("section", *(tag("article", _rollout(one)) for one in by_step[index]))


def _rollout(rollout: Rollout) -> Html:
    values = (
        (name, f"{x:.4g}" if isinstance(x, int | float) else "none") for name, x in rollout.rewards.items()
    )
    rewards = ", ".join(f"{escaped(name)} {value}" for name, value in values)
    return _answer(f"step {rollout.step:,}: {rewards}", rollout.answer)


def _spread(count: int, most: int) -> list[int]:
    """Return up to so many evenly spaced indices, with the first and the last."""
    return sorted({round(index * (count - 1) / (most - 1)) for index in range(most)}) if count else []


def _history(answers: Mapping[int, Answer]) -> Iterator[Html]:
    stretches = []
    for answer, group in itertools.groupby(sorted(answers), answers.__getitem__):
        steps = list(group)
        stretches.append(_Stretch(steps[0], steps[-1], answer))
    shown = _spread(len(stretches), _SHOWN)
    for index, following in itertools.pairwise([*shown, len(stretches)]):
        yield _entry(stretches[index])
        between = stretches[index + 1 : following]
        if len(between) > 1:
            title = f"{len(between):,} more, at {_steps(between[0].first, between[-1].last)}"
            yield tag("details", tag("summary", title), *map(_entry, between))
        else:
            yield from map(_entry, between)


def _entry(stretch: _Stretch) -> Html:
    return _answer(_steps(stretch.first, stretch.last), stretch.answer)


def _answer(title: str, answer: Answer) -> Html:
    text, is_cut_off = answer
    if text is None:
        parts = [tag("i", "The output was not finite.")]
    else:
        parts = [tag("span", escaped(text)) if text.strip() else tag("i", "No text")]
    if is_cut_off:
        parts.append(tag("i", " (cut off)"))
    return tag("dl", tag("dt", title), tag("dd", *parts))


def _steps(first: int, last: int) -> str:
    return f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"

"""Shows how the answer to each prompt changed over a run, with the runs side by side."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from unified_trainer.report.markup import Html, tag
from unified_trainer.report.reading import Answer, RunLog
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


def _history(answers: Mapping[int, Answer]) -> Iterator[Html]:
    stretches = []
    for answer, group in itertools.groupby(sorted(answers), answers.__getitem__):
        steps = list(group)
        stretches.append(_Stretch(steps[0], steps[-1], answer))
    shown = sorted({round(index * (len(stretches) - 1) / (_SHOWN - 1)) for index in range(_SHOWN)})
    for index, following in itertools.pairwise([*shown, len(stretches)]):
        yield _entry(stretches[index])
        between = stretches[index + 1 : following]
        if len(between) > 1:
            title = f"{len(between):,} more, at {_steps(between[0].first, between[-1].last)}"
            yield tag("details", tag("summary", title), *map(_entry, between))
        else:
            yield from map(_entry, between)


def _entry(stretch: _Stretch) -> Html:
    text, is_cut_off = stretch.answer
    if text is None:
        parts = [tag("i", "The output was not finite.")]
    else:
        parts = [tag("span", escaped(text)) if text.strip() else tag("i", "No text")]
    if is_cut_off:
        parts.append(tag("i", " (cut off)"))
    return tag("dl", tag("dt", _steps(stretch.first, stretch.last)), tag("dd", *parts))


def _steps(first: int, last: int) -> str:
    return f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"

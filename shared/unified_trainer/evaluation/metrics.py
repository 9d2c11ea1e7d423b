"""Scores a model's answers, with a built-in function or a user's. Both are called as TRL calls a reward."""

import copy
import importlib
import inspect
import math
import traceback
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from decimal import Decimal
from inspect import Parameter
from typing import Any, NamedTuple

import numpy as np

from unified_trainer.data.chats.messages import END_OF_REASONING, Message
from unified_trainer.evaluation.numbers import Number, is_unclear, last_number_in
from unified_trainer.utils import user_code
from unified_trainer.utils.errors import InputError, quoted
from unified_trainer.utils.trees import describe
from unified_trainer.utils.user_code import VARIADIC, import_function, name_of, parameters_of

MetricFunction = Callable[..., Sequence[float | None]]
"""Takes a list for each argument that it names, and gives a score for each answer, or None to skip it."""

_ARGUMENTS = ("prompts", "completions", "completion_ids", "references")
_WITHHELD = (*_ARGUMENTS, "prompt", "completion")
"""Columns that are no arguments. A function that asks for `completion` would score the right answers."""
_SIGNATURE = "Write it as `f(prompts, completions, **columns)`."


class Answer(NamedTuple):
    """What a model answered to a record, with all that a metric may ask for."""

    prompt: str | list[Message]
    completion: str
    tokens: Sequence[int]
    reference: Any
    """The right answer, or None if the record has none."""
    columns: Mapping[str, Any]
    location: str


def exact_match(completions: Sequence[Any], references: Sequence[Any]) -> list[float]:
    """Give 1 where an answer is its reference, but for the white space around them."""
    return [
        float(_normalized(_text_of(completion)) in _accepted_texts(reference))
        for completion, reference in zip(completions, references, strict=True)
    ]


def last_number(completions: Sequence[Any], references: Sequence[Any]) -> list[float]:
    """Give 1 where the last number of an answer equals that of its reference."""
    found = (last_number_in(_text_of(completion)) for completion in completions)
    return [
        float(number is not None and any(map(number.equals, _accepted_numbers(reference))))
        for number, reference in zip(found, references, strict=True)
    ]


def whole_text_of(completion: str | list[Message]) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _text_of(completion: str | list[Message]) -> str:
    return _without_reasoning(whole_text_of(completion))


def _without_reasoning(text: str) -> str:
    return text.rpartition(END_OF_REASONING)[2]


def _normalized(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def _accepted_texts(reference: Any) -> list[str]:
    """Return the right answers. A reference is a text, a number, or a list of those that count."""
    texts = []
    for value in reference if isinstance(reference, list) else [reference]:
        if value is not None and not isinstance(value, str | int | float | Decimal):
            raise InputError(
                f"the right answer is {describe(value)}. Give a text, a number or a list of them."
            )
        if isinstance(value, bool):
            texts += [str(value), str(value).lower()]
        elif isinstance(value, float) and value.is_integer():  # A table with a gap turns 18 into 18.0.
            texts += [str(value), str(int(value))]
        elif value is not None and not (isinstance(value, float) and math.isnan(value)):
            texts.append(_normalized(_without_reasoning(str(value))))
    if not any(texts):
        raise InputError("the right answer is empty. Give one, or remove the record.")
    return [text for text in texts if text]


def _accepted_numbers(reference: Any) -> list[Number]:
    texts = _accepted_texts(reference)
    if unclear := next(filter(is_unclear, texts), None):
        raise InputError(f"the right answer, {unclear[:60]!r}, is no clear number. Write it as in -1234.5.")
    if not (numbers := [number for text in texts if (number := last_number_in(text))]):
        raise InputError(
            f"the right answer, {texts[0][:60]!r}, has no number for `last_number`. Give it one, or use "
            "`exact_match`."
        )
    return numbers


_BUILT_IN: dict[str, tuple[MetricFunction, Callable[[Any], object]]] = {
    "exact_match": (exact_match, _accepted_texts),
    "last_number": (last_number, _accepted_numbers),
}
"""Each metric, with the function that reads its references and refuses a bad one."""


class Metric:
    """A built-in metric, `module:function`, or a function. `option` is the setting that names it.

    Messages call it a `kind`.
    """

    def __init__(self, metric: str | MetricFunction, option: str, kind: str = "metric") -> None:
        self._read_reference: Callable[[Any], object] | None = None
        if not isinstance(metric, str):
            self._function = metric
        elif metric in _BUILT_IN:
            self._function, self._read_reference = _BUILT_IN[metric]
        else:
            self._function = _import_metric(metric, option)
        self._title = f"The {kind} `{metric if isinstance(metric, str) else name_of(metric)}`"
        parameters = parameters_of(self._function) or []
        self._named = [parameter for parameter in parameters if parameter.kind not in VARIADIC]
        self._takes_all = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters)
        self._columns: list[str] = []

    @property
    def is_built_in(self) -> bool:
        return self._read_reference is not None

    @property
    def needs_references(self) -> bool:
        return any(one.name == "references" and one.default is one.empty for one in self._named)

    @property
    def arguments(self) -> list[str]:
        """The names of what the function is given."""
        named = {parameter.name for parameter in self._named}
        return [name for name in (*_ARGUMENTS, *self._columns) if self._takes_all or name in named]

    def check_reference(self, reference: Any) -> None:
        if self._read_reference:
            self._read_reference(reference)

    def bind(self, columns: Collection[str]) -> None:
        """Offer the function the records' columns, and refuse it if it cannot be called with them."""
        self._columns = [name for name in columns if isinstance(name, str) and name not in _WITHHELD]
        offered = [*_ARGUMENTS, *self._columns]
        if inspect.iscoroutinefunction(self._function):
            raise InputError(f"{self._title} is `async`. Wrap it in a plain function, with `asyncio.run`.")
        for parameter in self._named:
            is_offered = parameter.name in offered and parameter.kind is not Parameter.POSITIONAL_ONLY
            if not is_offered and parameter.default is parameter.empty:
                raise InputError(
                    f"{self._title} needs an argument `{parameter.name}`, but is given only these, by name: "
                    f"{quoted(offered)}. {_SIGNATURE}"
                )
        if not {"completions", "completion_ids"}.intersection(self.arguments):
            raise InputError(f"{self._title} does not take the model's answers. {_SIGNATURE}")

    def scores(self, answers: Sequence[Answer]) -> list[float | None]:
        """Return the score of each answer, or None where the metric does not apply."""
        try:
            result = self._call(answers)
        except Exception as error:
            raise self._failure(answers, error) from error
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != len(answers):
            got = f"a list of {len(values)}" if isinstance(values, list | tuple) else describe(values)
            raise InputError(
                f"{self._title} returned {got} for {len(answers)} answers, from {answers[0].location} on. "
                "Return a list with a score for each."
            )
        return [self._as_score(value, answer) for value, answer in zip(values, answers, strict=True)]

    def _call(self, answers: Sequence[Answer]) -> Any:
        return self._function(
            **{name: [_argument(answer, name) for answer in answers] for name in self.arguments}
        )

    def _as_score(self, value: Any, answer: Answer) -> float | None:
        if value is None:
            return None
        is_number = hasattr(value, "__float__") and not isinstance(value, str) and not np.ndim(value)
        if is_number and math.isfinite(value):
            return float(value)
        raise InputError(
            f"{self._title} returned {value if is_number else describe(value)} for {answer.location}. Return "
            "a finite number, or None where it does not apply."
        )

    def _failure(self, answers: Sequence[Answer], error: Exception) -> InputError:
        """Return the message for a function that raised. It is tried on each answer to find the record."""
        where = f"the {len(answers)} answers from {answers[0].location} on"
        for answer in answers:
            try:
                self._call([answer])
            except Exception as own:
                if type(own) is type(error):
                    where, error = f"{answer.location}, whose answer was {answer.completion[:200]!r}", own
                    break
        return InputError(f"{self._title} failed on {where}: {_cause(error)}.")


def _import_metric(reference: str, option: str) -> MetricFunction:
    try:
        return import_function(reference, option)
    except InputError:
        raise
    except Exception as error:  # The module's own code runs.
        raise InputError(f"`{option}` is {reference}, whose import failed: {_cause(error)}.") from error


def _cause(error: Exception) -> str:
    """Return an error of the user's code, with the outermost line of that code."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = (__file__, user_code.__file__, importlib.__file__)
    theirs = (one for one in frames if one.filename not in ours and not one.filename.startswith("<frozen"))
    place = next((f" ({frame.filename}, line {frame.lineno})" for frame in theirs), "")
    return f"{type(error).__name__}: {error}{place}"


def _argument(answer: Answer, name: str) -> Any:
    """Return one answer's part of an argument. As in TRL, the answer to messages is a list of messages."""
    if name == "completions":
        is_text = isinstance(answer.prompt, str)
        return answer.completion if is_text else [{"role": "assistant", "content": answer.completion}]
    own = {"prompts": answer.prompt, "completion_ids": list(answer.tokens), "references": answer.reference}
    return copy.deepcopy(own[name] if name in own else answer.columns.get(name))  # A function may change it.

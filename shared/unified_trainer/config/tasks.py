"""A task: records that a model answers, and the metric that scores its answers."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from unified_trainer.config.record_fields import ColumnTemplate
from unified_trainer.schema.section import FREE, Section, refuse
from unified_trainer.schema.types import Count, NonNegative, UserPath, expecting, is_reference
from unified_trainer.utils.encoding import is_encoding

CHOICE = "choice"
ANSWER_METRICS = ("exact_match", "last_number")
METRICS = (*ANSWER_METRICS, CHOICE)
AnswerFormat = Literal["text", "index", "letter"]

_OF_CHOICES = ("choices_field", "answer_format", "choice_delimiter")
_OF_SAMPLING = ("max_tokens", "stop", "temperature")


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


_Text = Annotated[str, Field(min_length=1)]
Stops = Annotated[tuple[_Text, ...], BeforeValidator(_as_list, json_schema_input_type=list[str] | str)]
Name = Annotated[str, Field(pattern=r"^\w[\w.-]*$"), expecting("letters, digits, `_`, `.` and `-`")]


def function_name(function: str) -> str:
    """Return the name in a log of a built-in function, or of `module:function`."""
    return function.rpartition(":")[2].rpartition(".")[2]


class TaskConfig(Section):
    """Records that the model answers, and [how its answers are scored](evaluation.md)."""

    either: ClassVar = ("prompt_field", "prompt_template")

    name: Name
    """The score is logged as `eval_<name>_<metric>`."""
    path: Annotated[UserPath, FREE]
    """A file, folder, glob or data set of records."""
    metric: str
    """`exact_match`, `last_number`, `choice`, or your own as `module:function`."""
    prompt_field: _Text | None = None
    """The field that is asked. Null takes the one that was trained on, `prompt`, `messages` or
    `question`."""
    prompt_template: ColumnTemplate | None = None
    """Instead of `prompt_field`, a text in which each `{column}` is filled in."""
    response_field: _Text | None = None
    """The field with the right answer. Null takes the last reply of the messages, the field that was trained
    on, `completion` or `answer`."""
    response_template: ColumnTemplate | None = None
    """The same as `prompt_template`, instead of `response_field`."""
    max_tokens: Count = 256
    """The most tokens in an answer."""
    stop: Stops = ()
    """Texts that end an answer, beside the model's own end."""
    temperature: NonNegative = 0.0
    """0 takes the likeliest token at each step."""
    choices_field: _Text = "choices"
    """For `choice`, the field with the list of choices."""
    answer_format: AnswerFormat | None = None
    """How the right choice is named: by its `text`, its `index` from 0, or its `letter`. Null takes the one
    that fits all records."""
    choice_delimiter: str | None = None
    """What stands between the prompt and a choice. Null is a space, unless white space is there already, or a
    chat template or the template of the training ends the prompt."""
    limit: Count | None = None
    """Score only the first so many records."""
    encoding: Annotated[str, FREE] = "utf-8"
    """The encoding of files without a byte-order mark, such as `cp1252`."""

    @property
    def names_code(self) -> bool:
        """True if opening the task imports the user's code."""
        return self.metric not in METRICS

    @property
    def metric_name(self) -> str:
        return function_name(self.metric)

    @property
    def log_name(self) -> str:
        return f"eval_{self.name}_{self.metric_name}"

    @field_validator("metric")
    @classmethod
    def _check_metric(cls, metric: str) -> str:
        if metric not in METRICS and not is_reference(metric):
            raise ValueError("Input should be `exact_match`, `last_number`, `choice` or `module:function`")
        return metric

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str) -> str:
        if not is_encoding(name):
            raise ValueError("Input should be an encoding, such as utf-8 or cp1252")
        return name

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.response_field and self.response_template:
            raise refuse("response_field", "and `response_template` are both set. Keep one of them.")
        for name in _OF_SAMPLING if self.metric == CHOICE else _OF_CHOICES:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise refuse(name, f"has no effect with the metric `{self.metric_name}`. Remove it.")
        return self

"""The `data` section of a config, and its sources."""

import datetime
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    JsonValue,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from unified_trainer.config.record_fields import ColumnTemplate, RecordFields
from unified_trainer.config.tasks import Name
from unified_trainer.schema.checking import describe_problem, requirement
from unified_trainer.schema.section import FREE, RESOLVED, Section, refuse
from unified_trainer.schema.types import (
    Count,
    Fraction,
    NonNegativeInt,
    Positive,
    Rate,
    UserPath,
    split_names,
)
from unified_trainer.utils.encoding import is_encoding
from unified_trainer.utils.errors import suggest

CHATML, WORLD, NO_TEMPLATE = "chatml", "rwkv_world", "none"
SEQ_LEN, PRETRAINED_SEQ_LEN, LONGEST_SEQ_LEN = 128, 1024, 4096
"""The default row for plain text, that of a pretrained model, and the longest that examples get unasked."""
Droppable = Literal["reasoning", "system", "tools", "tool_calls", "text_beside_calls", "records"]

_STAGES = ("collate", "bind", "transform", "limit", "reduce")
STAGE_OPTIONS = {
    "train": {name: name for name in _STAGES} | {"transform": "train_transform"},
    "validation": {name: f"validation_{name}" for name in _STAGES},
}
"""The option that sets each stage of the dataflow, for each split."""
DATAFLOW_OPTIONS = tuple(option for names in STAGE_OPTIONS.values() for option in names.values())

_RESERVED = {"messages", "conversations", "tools", "add_generation_prompt", "strftime_now", "chat_template"}
"""The variables of a chat template that a user may not set."""
_BUFFER_SIZE = 4096
_SPLIT_AT_COMMAS = BeforeValidator(split_names, json_schema_input_type=list[Droppable] | str)


class SourceConfig(BaseModel):
    """One source of data, described in docs/data.md. It is no `Section`, since it counts as one value."""

    model_config = Section.model_config

    path: UserPath
    name: Name | None = None
    weight: Positive | None = None
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    content_field: str | None = None
    prompt_field: str | None = None
    response_field: str | None = None
    prompt_template: ColumnTemplate | None = None
    response_template: ColumnTemplate | None = None
    streaming: bool = False
    buffer_size: Count = _BUFFER_SIZE
    dtype: Literal["uint16", "uint32"] | None = None


Sources = UserPath | SourceConfig | tuple[UserPath | SourceConfig, ...] | None


class DataConfig(Section):
    """The data that a run trains and evaluates on, and how it becomes rows of tokens."""

    either: ClassVar = ("validation", "validation_fraction")

    train: Annotated[Sources, FREE] = None
    """A file, folder, glob or Hub name, or [a source or a list of them](data.md#sources); required, unless
    the data is in memory or a function in `model.custom` gives it. A continued
    run may find the same data elsewhere."""
    validation: Annotated[Sources, FREE] = None
    """What to evaluate on, in the same forms. A named source is also logged as `eval_<name>_loss`."""
    validation_fraction: Fraction | None = None
    """Instead of `validation`, hold out this share at the end of each source, or of a data function's rows,
    drawn by the seed."""
    encoding: Annotated[str, FREE] = "utf-8"
    """The encoding of files without a byte-order mark, such as `cp1252`. Text is read as UTF-8 with LF
    line ends, however it was saved. `raw` takes a file's bytes as they are."""
    tokenizer: Annotated[str, Field(min_length=1)] = "bytes"
    """`bytes` has one id for each of the 256 bytes, and no special tokens. `rwkv_world`, for `rwkv7`, has the
    ids of RWKV's World models and ends a document with 0; it needs the `rwkv` extra. Anything else is a
    folder, a GGUF file or a Hub name, and needs the `hf` extra."""
    seq_len: Count = Field(default_factory=lambda: SEQ_LEN)
    """Tokens in a row. For examples with replies, a new run takes what the longest needs, up to the model's
    context and 4,096. For plain text it is 128, or 1,024 with a pretrained model."""
    content_field: Annotated[str | None, FREE] = None
    """The field of a record that holds its text, its messages or its token ids. Null recognises
    [the layout](chats.md#layouts)."""
    prompt_field: str | None = None
    """Instead of `content_field`: what is asked, and is not trained on. Supervised tuning needs a response
    with it."""
    response_field: str | None = None
    """The reply to the prompt."""
    prompt_template: ColumnTemplate | None = None
    """Instead of `prompt_field`, a text in which each `{column}` is filled in. `{{` is a brace."""
    response_template: ColumnTemplate | None = None
    """The same, instead of `response_field`."""
    chosen_field: str = "chosen"
    """The preferred reply of [a pair](chats.md#pairs)."""
    rejected_field: str = "rejected"
    """The other reply of a pair."""
    drop: Annotated[tuple[Droppable, ...], _SPLIT_AT_COMMAS, FREE] = Field(default_factory=tuple)
    """What to remove from conversations [on purpose](chats.md#nothing-is-left-out). `records` drops those
    that the template cannot show."""
    chat_template: str | None = None
    """A Jinja template, or the file that holds it, in place of the tokenizer's. `chatml` is built in and can
    show tools. So is [`rwkv_world`](rwkv7-tuning.md#chats), which a new run with that tokenizer takes if its
    data has replies. `none` uses no template."""
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Further variables for the template, such as `enable_thinking`."""
    chat_date: datetime.date | None = None
    """The day that a template sees if it asks for today's. Null is the day on which the run starts."""
    packing: bool = True
    """Put several documents into a row. False gives each a row of its own."""
    isolate_documents: bool = True
    """A packed document sees none of the others.

    False cuts plain text into rows with no regard to documents.
    """
    overlong: Literal["drop", "truncate", "error"] | None = None
    """For an example with replies that does not fit a row. Null drops up to 5% of a source's examples, and
    refuses more. Plain text is cut into windows."""
    fim_rate: Rate = 0.0
    """The chance that a document is rearranged for fill-in-the-middle."""
    fim_spm_rate: Rate = 0.0
    """The chance that such a document has its suffix first."""
    bos_rate: Rate = 1.0
    """The chance that a document keeps the BOS that its tokenizer adds."""
    cache_dir: Annotated[UserPath | None, FREE] = None
    """Where tokenized data is kept. Null is `UNIFIED_TRAINER_CACHE`, or else the user's cache folder."""
    skip_steps: NonNegativeInt = 0
    """Batches to jump over when the run starts; in a branch, those that caused a loss spike."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """Arguments for the data function in `model.custom`."""
    dataflow: dict[str, JsonValue] = Field(default_factory=dict)
    """For `model.type: custom`, [how a batch reaches the loss](dataflow.md#in-a-config)."""

    def sources(self, role: str) -> list[SourceConfig]:
        """Return the sources of `train` or of `validation`, in whichever form they were given."""
        if (given := getattr(self, role)) is None:
            return []
        items = given if isinstance(given, tuple) else (given,)
        return [item if isinstance(item, SourceConfig) else SourceConfig(path=item) for item in items]

    def evaluated_sources(self) -> list[SourceConfig]:
        return self.sources("train" if self.validation_fraction else "validation")

    def record_fields(self, source: SourceConfig) -> RecordFields:
        return RecordFields.from_settings(source).with_defaults(RecordFields.from_settings(self))

    @property
    def reply_fields(self) -> tuple[str, str]:
        return self.chosen_field, self.rejected_field

    def check_for_examples(self, prefix: str = "") -> None:
        """Refuse what an objective on single examples cannot use: half of one, and the fields of pairs."""
        RecordFields.from_settings(self).check(prefix, needs_both=True)
        for where, source in self._sources_by_field():
            self.record_fields(source).check(prefix + where, where="", needs_both=True)
        if changed := self.model_dump(exclude_defaults=True, include={"chosen_field", "rejected_field"}):
            problem = "is for preference pairs. Set `objective.type: dpo`, or remove it."
            raise refuse(prefix + min(changed), problem)

    def non_default_fields(self) -> dict[str, Any]:
        """Return the fields that ask for more than plain text gets anyway."""
        plain = {"content_field": "text", "overlong": "drop"}
        given = self.model_dump(exclude_defaults=True)
        return {name: value for name, value in given.items() if plain.get(name) != value}

    def paths(self, role: str) -> str:
        return ", ".join(str(source.path) for source in self.sources(role))

    @field_validator("train", "validation", mode="before")
    @classmethod
    def _parse_sources(cls, given: Any) -> Any:
        """Parse the sources here, since pydantic would report an error for each form that they may have."""
        if not isinstance(given, list | tuple):
            return None if given is None else _parse_source(given, "")
        if not given:
            raise ValueError("Input should be at least one source")
        return tuple(_parse_source(source, f"{index}.") for index, source in enumerate(given))

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str) -> str:
        if name != "raw" and not is_encoding(name):
            raise ValueError("Input should be `raw` or an encoding, such as utf-8 or cp1252")
        return name

    @field_validator("chat_template")
    @classmethod
    def _check_template(cls, template: str | None, info: ValidationInfo) -> str | None:
        """Require the template's text in a resolved config, so that a run does not depend on the file."""
        if template is not None and info.context == RESOLVED and not is_chat_template(template):
            raise ValueError(
                "Input should be `chatml`, `rwkv_world`, `none`, a Jinja template, or a UTF-8 file of up to "
                "1 MiB with one"
            )
        return template

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._refuse_unused("fim_spm_rate", unless=self.fim_rate > 0, needs="`data.fim_rate`")
        self._refuse_unused("isolate_documents", unless=self.packing, needs="`data.packing`")
        RecordFields.from_settings(self).check()
        if self.encoding == "raw" and self.tokenizer not in ("bytes", "rwkv_world"):
            problem = f"is raw, but `{self.tokenizer}` tokenizes text. Name the text's encoding."
            raise refuse("encoding", problem)
        if reserved := self.chat_template_kwargs.keys() & _RESERVED:
            problem = f"sets `{min(reserved)}`, which comes with each record. Remove it."
            raise refuse("chat_template_kwargs", problem)
        if self.chosen_field == self.rejected_field:
            raise refuse("chosen_field", "and `rejected_field` name the same column. Change one of them.")
        self._check_sources()
        return self

    def _sources_by_field(self) -> Iterator[tuple[str, SourceConfig]]:
        """Yield each source with what precedes its fields' names, such as `train.0.`."""
        for role in ("train", "validation"):
            for index, source in enumerate(self.sources(role)):
                yield f"{role}.{index}." if isinstance(getattr(self, role), tuple) else f"{role}.", source

    def _check_sources(self) -> None:
        for prefix, source in self._sources_by_field():
            self.record_fields(source).check(prefix, where="")
        for role in ("train", "validation"):
            sources = self.sources(role)
            names = [source.name for source in sources if source.name]
            if len(set(names)) < len(names):
                raise refuse(role, "has two sources of one name. Rename one.")
            if any(source.buffer_size != _BUFFER_SIZE and not source.streaming for source in sources):
                raise refuse(role, "has a `buffer_size`, which has no effect without `streaming`. Remove it.")
        if any(source.weight or source.streaming for source in self.sources("validation")):
            problem = "is evaluated whole. Remove `weight` and `streaming`, or name a smaller `split`."
            raise refuse("validation", problem)
        train = self.sources("train")
        mixes = len(train) > 1 and any(source.weight or source.streaming for source in train)
        if mixes and not all(source.weight for source in train):
            problem = "is a mixture, in which each source needs a `weight`. Add the missing ones."
            raise refuse("train", problem)
        if self.validation_fraction and any(source.streaming for source in train):
            problem = "cannot hold out the end of a stream. Name `data.validation`."
            raise refuse("validation_fraction", problem)


def is_chat_template(text: str) -> bool:
    """Return whether `data.chat_template` holds a template or a built-in name, rather than a path."""
    return text in (CHATML, WORLD, NO_TEMPLATE) or bool(re.search(r"\{[{%]", text))


def _parse_source(given: Any, prefix: str) -> Path | SourceConfig:
    """Check a path, or a mapping of a source's fields. `prefix` is its index in a list, for messages."""
    if isinstance(given, SourceConfig):
        return given
    try:
        if isinstance(given, Mapping):
            return SourceConfig.model_validate(given)
        return SourceConfig(path=given).path
    except ValidationError as error:
        finding = min(error.errors(), key=lambda finding: finding["type"] != "extra_forbidden")
    if not isinstance(given, Mapping):
        raise ValueError(f"Input should {requirement(finding)}, or a source or a list of them")
    name = str(finding["loc"][0])
    problems = {
        "extra_forbidden": f"is not a setting of a source. {suggest(name, SourceConfig.model_fields)}",
        "missing": "is missing. Name a file, a folder, a glob or a data set on the Hub.",
    }
    raise refuse(prefix + name, problems.get(finding["type"], describe_problem(finding["input"], [finding])))

"""What `export --verify` asks of a tool that an export is made for, and what that answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from unified_trainer.engine.protocol import Array
from unified_trainer.model_io.export import Export
from unified_trainer.plugins.optional import Plugin


@dataclass(frozen=True)
class Questions:
    messages: Sequence[dict[str, Any]]
    """A chat that awaits a reply. It is empty for a model without a template."""
    variables: Mapping[str, Any]
    """The variables of the template."""
    untidy: str
    """The plain text to encode if there is no chat."""
    text: str
    """The plain text to score."""
    text_ids: list[int]
    stops: frozenset[int]
    """The run's stop tokens. They only tell which further ones a tool adds by itself."""
    has_world_ids: bool = False
    """True if the ids are those of RWKV's World tokenizer, the only one that the `rwkv` package brings."""
    are_exact: Callable[[Array], bool] = lambda _: False
    """Tells whether logits are the run's within fp32's limit, so that no more precise pass is needed."""


@dataclass(frozen=True)
class Answers:
    ids: list[int] | None
    """The ids of the chat, or else of the untidy text. None if the tool leaves tokenizing to its user."""
    text_ids: list[int]
    """The ids that were scored. A tool that takes only text may have others than the run."""
    logits: Array
    stops: frozenset[int] | None
    """None if the tool leaves stopping to its user."""
    arithmetic: str = "fp32"
    """The coarsest type in which the tool had to compute: fp32, fp16, bf16 or int8."""
    notes: Sequence[str] = ()


class LacksFamily(Exception):
    """A tool can load no model of this kind, whoever wrote it."""


class Consumer(NamedTuple):
    name: str
    missing: Sequence[str]
    """The packages or programs that it needs and that are not installed."""
    ask: Callable[[Export, Questions], Answers]
    widens: bool = True
    """It holds all weights in fp32."""


class Written(NamedTuple):
    """What an export on the disk is."""

    format: str
    dtype: str
    """Its type, as `Export.dtype` names it."""
    is_adapter: bool


class ConsumersPlugin(Protocol):
    def consumers_of(self, format: str) -> list[Consumer]:
        """Return the tools that read a format, installed or not."""

    def describe(self, out: Path) -> Written:
        """Tell what an export is from its headers, or refuse what is none."""


CONSUMERS = Plugin[ConsumersPlugin]("consumers", extra="hf")

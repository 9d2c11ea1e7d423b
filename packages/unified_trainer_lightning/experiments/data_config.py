"""The `data` section of an experiment: its table, the roles of the columns, and the folds."""

from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, StrictBool

from unified_trainer.schema.section import FREE
from unified_trainer.schema.types import NonNegativeInt
from unified_trainer.utils.encoding import is_encoding
from unified_trainer_lightning.experiments.base_config import (
    MISSING,
    BaseConfig,
    OneOrMany,
    Seed32,
    Text,
    validated_as,
)
from unified_trainer_lightning.experiments.enums import TaskTypes

Kind = Literal["number", "category", "date", "text"]
_Texts = Annotated[Any, validated_as(OneOrMany[Text])]
_FOLD_FIELDS = ("fold_column", "split_column", "time_column")


@dataclass
class DataConfig(BaseConfig):
    """An experiment's data. docs/experiments.md and docs/tables.md describe the fields."""

    section: ClassVar[str] = "data."

    path: Annotated[Text | None, FREE] = None
    target: Text = MISSING
    features: Annotated[Any, validated_as(OneOrMany[Text] | None)] = None
    drop: _Texts = field(default_factory=list)
    id: Text | None = None
    groups: Annotated[_Texts, Field(max_length=2)] = field(default_factory=list)
    within: Text | None = None
    stratify: Annotated[Any, validated_as(StrictBool | Text | None)] = None
    n_folds: Annotated[NonNegativeInt, Field(ge=3, le=100)] = 4
    fold_index: Annotated[NonNegativeInt | None, FREE] = 0
    fold_column: Text | None = None
    split_column: Text | None = None
    split_seed: Seed32 | None = None
    task: Annotated[TaskTypes | str | None, validated_as(TaskTypes | None)] = None
    positive: Annotated[Any, validated_as(Text | None)] = None
    types: Annotated[dict[str, str], validated_as(dict[Text, Kind])] = field(default_factory=dict)
    decimal: Annotated[str | None, validated_as(Literal[".", ","] | None), FREE] = None
    day_first: Annotated[bool | None, FREE] = None
    encoding: Annotated[Text | None, FREE] = None
    sheet: Annotated[Text | None, FREE] = None
    datamodule: Text | None = None
    time_column: Text | None = None
    missing: Annotated[_Texts, FREE] = field(default_factory=list)
    not_missing: Annotated[_Texts, FREE] = field(default_factory=list)

    def check(self) -> None:
        super().check()
        given = [name for name in _FOLD_FIELDS if getattr(self, name)]
        if len(given) > 1:
            raise self.refuse(given[0], f"and `data.{given[1]}` are both set. Keep one of them.")
        if self.features is not None and self.drop:
            raise self.refuse("features", "and `data.drop` are both set. Keep one of them.")
        if len(set(self.groups)) < len(self.groups):
            raise self.refuse("groups", f"has `{self.groups[0]}` twice. Name it once.")
        if words := set(self.missing) & set(self.not_missing):
            problem = f"and `data.not_missing` both have `{min(words)}`. Keep it in one of them."
            raise self.refuse("missing", problem)
        if self.encoding and not is_encoding(self.encoding):
            raise self.refuse("encoding", f"is {self.encoding!r}. Name an encoding, such as cp1252.")

    def fold_columns(self) -> list[str]:
        """Return the column from which the folds follow, if there is one."""
        return [getattr(self, name) for name in _FOLD_FIELDS if getattr(self, name)]

    def roles(self) -> dict[str, str]:
        """Return the columns that are named here, each with the first field that names it."""
        roles: dict[str, str] = {}
        lists = ("features", "groups", "drop", "types")
        for role in ("target", "id", "within", "stratify", *_FOLD_FIELDS, *lists):
            value = getattr(self, role)
            names = value if isinstance(value, list | dict) else [value]
            for name in names:
                if isinstance(name, str):
                    roles.setdefault(name, f"`data.{role}`")
        return roles

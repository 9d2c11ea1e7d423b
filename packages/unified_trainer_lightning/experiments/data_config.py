"""Which table an experiment reads, and how it is cut into folds."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, StrictBool

from unified_trainer.schema.types import NonNegativeInt
from unified_trainer.utils.encoding import is_encoding
from unified_trainer_lightning.experiments.checked import MISSING, Checked, Text, many, setting
from unified_trainer_lightning.experiments.enums import TaskTypes
from unified_trainer_lightning.experiments.trainers import Seed

Kind = Literal["number", "category", "date", "text"]


@dataclass
class DataConfig(Checked):
    section: ClassVar[str] = "data."

    path: str | None = setting(None, Text | None, free=True)
    target: str = setting(MISSING, Text)
    features: Any = setting(None, None | many(Text))
    drop: Any = setting([], many(Text))
    id: str | None = setting(None, Text | None)
    groups: Any = setting([], Annotated[many(Text), Field(max_length=2)])
    within: str | None = setting(None, Text | None)
    stratify: Any = setting(None, StrictBool | Text | None)
    n_folds: int = setting(4, Annotated[NonNegativeInt, Field(ge=3, le=100)])
    fold_index: int | None = setting(0, NonNegativeInt | None, free=True)
    fold_column: str | None = setting(None, Text | None)
    split_column: str | None = setting(None, Text | None)
    split_seed: int | None = setting(None, Seed | None)
    task: TaskTypes | str | None = setting(None, TaskTypes | None)
    positive: Any = setting(None, Text | None)
    types: dict[str, str] = setting({}, dict[Text, Kind])
    decimal: str | None = setting(None, Literal[".", ","] | None, free=True)
    day_first: bool | None = setting(None, bool | None, free=True)
    encoding: str | None = setting(None, Text | None, free=True)
    sheet: str | None = setting(None, Text | None, free=True)
    datamodule: str | None = setting(None, Text | None)
    time_column: str | None = setting(None, Text | None)
    missing: Any = setting([], many(Text), free=True)
    not_missing: Any = setting([], many(Text), free=True)

    def check(self) -> None:
        super().check()
        cuts = [name for name in ("fold_column", "split_column", "time_column") if getattr(self, name)]
        if len(cuts) > 1:
            raise self.refuse(cuts[0], f"and `data.{cuts[1]}` are both set. Keep one of them.")
        if self.features is not None and self.drop:
            raise self.refuse("features", "and `data.drop` are both set. Keep one of them.")
        if len(set(self.groups)) < len(self.groups):
            raise self.refuse("groups", f"has `{self.groups[0]}` twice. Name it once.")
        for word in set(self.missing) & set(self.not_missing):
            raise self.refuse(
                "missing", f"and `data.not_missing` both have `{word}`. Keep it in one of them."
            )
        if self.encoding and not is_encoding(self.encoding):
            raise self.refuse("encoding", f"is {self.encoding!r}. Name an encoding, such as cp1252.")

    def roles(self) -> dict[str, str]:
        """The columns that are named here, each with the first field that names it."""
        named: dict[str, str] = {}
        lists = ("features", "groups", "drop", "types")
        cuts = ("fold_column", "split_column", "time_column")
        for field in ("target", "id", "within", "stratify", *cuts, *lists):
            value = getattr(self, field)
            for name in (value or ()) if field in lists else [value]:
                if isinstance(name, str):
                    named.setdefault(name, f"`data.{field}`")
        return named

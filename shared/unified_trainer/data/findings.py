"""What reading a source found out, beside its tokens. A token store keeps it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Findings:
    layouts: Counter[str] = field(default_factory=Counter)
    """The number of records of each layout."""
    columns: dict[str, bool] = field(default_factory=dict)
    """The columns, each with whether any record's value was used."""
    notes: Counter[str] = field(default_factory=Counter)
    """The number of records that needed more than to be rendered as they are, by what was done."""
    prompts: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Conversations, by how the template's prompt for the first reply ends, and how the example's does."""
    stop_ids: set[int] = field(default_factory=set)
    """The tokens that end replies."""
    systems: set[str] = field(default_factory=set)
    """The system messages that conversations start with, empty for none. Two show that they differ."""
    wrote_tools: bool = False
    """True if a template that has no tools was given those of `chatml`."""

    @property
    def system_prompt(self) -> str | None:
        """The system message that every conversation starts with, if there is one."""
        return (next(iter(self.systems)) or None) if len(self.systems) == 1 else None

    @property
    def unused_columns(self) -> list[str]:
        return [name for name, is_used in self.columns.items() if not is_used]

    @contextmanager
    def without_notes(self) -> Iterator[None]:
        """Forget the notes that are made within, so that a record which is read twice counts once."""
        notes = self.notes.copy()
        try:
            yield
        finally:
            self.notes = notes

    def as_json(self) -> dict[str, Any]:
        prompts = [[*ends, count] for ends, count in self.prompts.items()]
        sets = {"stop_ids": sorted(self.stop_ids), "systems": sorted(self.systems)}
        return vars(self) | {"notes": +self.notes, "prompts": prompts} | sets

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Findings":
        """Return the findings that a store keeps. Any of them may be missing."""
        return cls(
            Counter(values.get("layouts")),
            values.get("columns", {}),
            Counter(values.get("notes")),
            Counter({(asked, shown): count for asked, shown, count in values.get("prompts", ())}),
            set(values.get("stop_ids", ())),
            set(values.get("systems", ())),
            values.get("wrote_tools", False),
        )

    @classmethod
    def merge(cls, several: Iterable["Findings"]) -> "Findings":
        """Return what holds for a run's sources together. Columns belong to one source, and are left out."""
        total = cls()
        for findings in several:
            total.layouts += findings.layouts
            total.notes += findings.notes
            total.prompts += findings.prompts
            total.stop_ids |= findings.stop_ids
            total.systems |= findings.systems
            total.wrote_tools |= findings.wrote_tools
        return total

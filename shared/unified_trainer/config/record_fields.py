"""Which columns of a record make an example. `data` names them for all sources, and a source for itself."""

import string
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator

from unified_trainer.schema.section import refuse

_SIDES = (("prompt_field", "prompt_template"), ("response_field", "response_template"))


@lru_cache(64)
def split_template(template: str) -> list[tuple[str, str]]:
    """Split a template into pairs of a literal text and the column that follows it, which may be empty."""
    with suppress(ValueError):  # A lone brace
        parsed = list(string.Formatter().parse(template))
        if not any(name == "" or spec or conversion for _, name, spec, conversion in parsed):
            return [(literal, name or "") for literal, name, _, _ in parsed]
    raise ValueError("Input should name columns as in {question}, and double any other brace, as in {{")


def template_columns(template: str | None) -> list[str]:
    """Return the columns that a template names, each once."""
    return list(dict.fromkeys(name for _, name in split_template(template or "") if name))


def _check_template(template: str) -> str:
    if not template_columns(template):
        raise ValueError("Input should name at least one column, as in {question}")
    return template


ColumnTemplate = Annotated[str, AfterValidator(_check_template)]


class RecordFields(NamedTuple):
    """The settings that name a record's content, or the two sides of a pair: a prompt and its response."""

    content_field: str | None = None
    prompt_field: str | None = None
    response_field: str | None = None
    prompt_template: str | None = None
    response_template: str | None = None

    @classmethod
    def from_settings(cls, settings: Any) -> "RecordFields":
        return cls(*(getattr(settings, name) for name in cls._fields))

    @property
    def pair_columns(self) -> list[str]:
        """The columns of the prompt and then of the response, if those are named."""
        columns = []
        for side in _SIDES:
            field, template = (getattr(self, name) for name in side)
            if template:
                columns += template_columns(template)
            elif field:
                columns.append(field)
        return columns

    def with_defaults(self, shared: "RecordFields") -> "RecordFields":
        """Return a source's fields, with those of `data` for the side of a pair that it does not name."""
        if self.content_field and not self.pair_columns:
            return self
        if not self.pair_columns:
            return shared._replace(content_field=None) if shared.pair_columns else shared
        values = self._asdict()
        for side in _SIDES:
            if not any(values[name] for name in side):
                values |= {name: getattr(shared, name) for name in side}
        return RecordFields(**values)

    def check(self, prefix: str = "", where: str = "data.", *, needs_both: bool = False) -> None:
        """Refuse two fields for one thing, and with `needs_both`, a prompt or a response alone."""
        values = self._asdict()
        given = [[name for name in side if values[name] is not None] for side in _SIDES]
        for names, other, other_side in zip(given, given[::-1], _SIDES[::-1], strict=True):
            if len(names) > 1:
                raise refuse(prefix + names[0], f"and `{names[1]}` are both set. Keep one of them.")
            if names and not other and needs_both:
                needs = f"`{where}{other_side[0]}` or `{where}{other_side[1]}`"
                problem = f"has no effect without {needs}. Set one, or remove this field."
                raise refuse(prefix + names[0], problem)
        if given[0] and self.content_field not in (None, "text"):
            problem = f"and `{given[0][0]}` are both set. Keep one, or give a source its own."
            raise refuse(prefix + "content_field", problem)

"""`key=value` overrides."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_origin

from ruamel.yaml import YAML, YAMLError

from unified_trainer.config.fields import find_leaf, types_in
from unified_trainer.errors import InputError

_SOURCES = ("data.train", "data.validation")


def apply_overrides(values: dict[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    """A copy of a config's raw values with the overrides set, left to right."""
    for name, text in map(split_override, overrides):
        values = _set(values, name, _parse(name, text))
    return values


def split_override(override: str) -> tuple[str, str]:
    name, equals, text = override.partition("=")
    if not equals or not all(name.strip().split(".")):
        raise InputError(f"{override!r} is no override. Write key=value, as in output_dir=runs/other.")
    return name.strip(), text


def _parse(name: str, text: str) -> Any:
    """A value is YAML, except that a path or a name stays as typed: `007` and `a#b` are good file names."""
    leaf = find_leaf(name)
    is_mapping = leaf and get_origin(leaf.info.annotation) is dict
    is_mapping = is_mapping or (
        name in _SOURCES and text[:1] + text[-1:] in ("[]", "{}") and not Path(text).exists()
    )
    if (
        name.startswith(_SOURCES)
        and text != "null"
        and name.endswith((".path", ".name", ".split", ".subset", ".revision", "_field"))
    ):
        return text
    if name.endswith(("prompt_template", "response_template")) and text != "null":
        return with_line_ends(text)
    if leaf and text != "null" and not is_mapping and {Path, str} & set(types_in(leaf.info.annotation)):
        return text
    return parse_value(name, text)


def with_line_ends(text: str) -> str:
    """Read a backslash and an n as a line end, which is hard to type in a shell."""
    return text.replace("\\n", "\n")


def parse_value(name: str, text: str) -> Any:
    if not text.strip():
        raise InputError(f"The override `{name}=` has no value. Give one, or write `{name}=null`.")
    try:
        return YAML(typ="safe", pure=True).load(text)
    except (YAMLError, ValueError, TypeError, RecursionError):
        raise InputError(f"The value in `{name}={text}` is not valid YAML. Check its brackets.") from None


def _set(values: dict[str, Any], name: str, value: Any, prefix: str = "") -> dict[str, Any]:
    key, _, rest = name.partition(".")
    current = values.get(key)
    section = current if isinstance(current, dict) else {}
    if prefix + key in _SOURCES and rest:
        if isinstance(current, list):
            raise InputError(
                f"`{prefix}{key}` is a list, so `{prefix}{name}` names no one source. Give the whole list."
            )
        section = {"path": current} if isinstance(current, str) else section
    if rest:
        return values | {key: _set(section, rest, value, f"{prefix}{key}.")}
    if isinstance(value, dict) and prefix + key not in _SOURCES:
        for inner, inner_value in value.items():
            section = _set(section, str(inner), inner_value, f"{prefix}{key}.")
        return values | {key: section}
    leaf = find_leaf(prefix + key)
    if value is not None and leaf and leaf.section.either and key in leaf.section.either:
        values = {other: kept for other, kept in values.items() if other not in leaf.section.either}
    return values | {key: value}

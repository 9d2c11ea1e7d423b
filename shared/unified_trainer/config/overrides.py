"""Applies the command line's `key=value` overrides to a config's raw values."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_origin

from ruamel.yaml import YAML, YAMLError

from unified_trainer.config.fields import find_leaf, types_in
from unified_trainer.utils.errors import InputError

_SOURCES = ("data.train", "data.validation", "evaluation.tasks")
"""The fields that take one mapping with a `path`, or a list of them."""
_SOURCE_TEXTS = (".path", ".name", ".split", ".subset", ".revision", "_field")
_LAYOUT_OPTIONS = ("name", "transpose", "reshape")
"""The options that `model.custom.<backend>.names` may give for one tensor."""


def apply_overrides(values: dict[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    """Return a copy of a config's raw values with the overrides set, left to right."""
    for name, text in map(split_override, overrides):
        values = _set(values, name, _parse(name, text))
    return values


def split_override(override: str) -> tuple[str, str]:
    name, equals, text = override.partition("=")
    if not equals or not all(name.strip().split(".")):
        raise InputError(f"{override!r} is no override. Write key=value, as in output_dir=runs/other.")
    return name.strip(), text


def _parse(name: str, text: str) -> Any:
    """Parse a value as YAML. A path or a name stays as typed, since `007` and `a#b` are good file names."""
    field, in_names, _ = name.partition(".names.")
    is_layout = name.endswith((".transpose", ".reshape")) or text.strip()[:1] in ("", "{", "'", '"')
    if in_names and _has_free_keys(f"{field}.names") and not is_layout:
        return text
    if text == "null" or _has_free_keys(name):
        return parse_value(name, text)
    if name in _SOURCES and text[:1] + text[-1:] in ("[]", "{}") and not Path(text).exists():
        return parse_value(name, text)
    if name == "objective.rewards":
        return parse_value(name, text) if text[:1] + text[-1:] in ("[]", "{}") else text
    if name in ("evaluation.samples", "objective.stop"):
        return parse_value(name, text) if text[:1] + text[-1:] == "[]" else unescape_newlines(text)
    if name.endswith(("prompt_template", "response_template")):
        return unescape_newlines(text)
    if name.startswith(_SOURCES) and name.endswith(_SOURCE_TEXTS):
        return text
    leaf = find_leaf(name)
    return text if leaf and {Path, str} & set(types_in(leaf.info.annotation)) else parse_value(name, text)


def _has_free_keys(name: str) -> bool:
    return (leaf := find_leaf(name)) is not None and get_origin(leaf.info.annotation) is dict


def unescape_newlines(text: str) -> str:
    """Read a backslash and an n as a line end, which is hard to type in a shell."""
    return text.replace("\\n", "\n")


def parse_yaml(text: str) -> Any:
    return YAML(typ="safe", pure=True).load(text)


def parse_value(name: str, text: str) -> Any:
    if not text.strip():
        raise InputError(f"The override `{name}=` has no value. Give one, or write `{name}=null`.")
    try:
        return parse_yaml(text)
    except (YAMLError, ValueError, TypeError, RecursionError):
        raise InputError(f"The value in `{name}={text}` is not valid YAML. Check its brackets.") from None


def _set(values: dict[str, Any], name: str, value: Any, prefix: str = "") -> dict[str, Any]:
    """Return a copy of the section at `prefix`, with the value set under its dotted name."""
    key, _, rest = name.partition(".")
    current = values.get(key)
    section = current if isinstance(current, dict) else {}
    if (rest or isinstance(value, dict)) and _has_free_keys(prefix + key):
        for inner in reversed(_free_keys(section, rest, are_names=key == "names")):
            value = {inner: value}
        return values | {key: _merged(section, value, are_names=key == "names")}
    if prefix + key in _SOURCES and rest:
        if isinstance(current, list) and current:
            kind = "task" if key == "tasks" else "source"
            raise InputError(
                f"`{prefix}{key}` is a list, so `{prefix}{name}` names no one {kind}. Give the whole list."
            )
        section = {"path": current} if isinstance(current, str) else section
    if prefix + key == "objective.rewards" and rest:
        raise InputError(
            f"`{prefix}{key}` is a list, so `{prefix}{name}` names no setting. Give the whole list."
        )
    if rest:
        return values | {key: _set(section, rest, value, f"{prefix}{key}.")}
    if isinstance(value, dict) and prefix + key not in (*_SOURCES, "objective.rewards"):
        for inner, inner_value in value.items():
            section = _set(section, str(inner), inner_value, f"{prefix}{key}.")
        return values | {key: section}
    leaf = find_leaf(prefix + key)
    if value is not None and leaf and leaf.section.either and key in leaf.section.either:
        values = {other: kept for other, kept in values.items() if other not in leaf.section.either}
    return values | {key: value}


def _free_keys(mapping: Any, path: str, *, are_names: bool) -> list[str]:
    """Split a path in a mapping with free keys. A tensor's name keeps its dots, as does an existing key."""
    if not path:
        return []
    if are_names:
        tensor, _, option = path.rpartition(".")
        return [tensor, option] if tensor and option in _LAYOUT_OPTIONS else [path]
    mapping = mapping if isinstance(mapping, dict) else {}
    known = (key for key in map(str, mapping) if f"{path}.".startswith(f"{key}."))
    key = max(known, key=len, default=path.partition(".")[0])
    return [key, *_free_keys(mapping.get(key), path[len(key) + 1 :], are_names=False)]


def _merged(old: Any, new: Any, *, are_names: bool) -> Any:
    """Merge a value into another. Keys are not split at their dots, just as in a file."""
    if not isinstance(new, dict):
        return new
    if not isinstance(old, dict):
        old = {"name": old} if are_names and isinstance(old, str) else {}
    return old | {str(key): _merged(old.get(str(key)), new[key], are_names=are_names) for key in new}

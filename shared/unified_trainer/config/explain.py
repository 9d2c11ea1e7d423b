"""Turns pydantic's findings into one message that names each field, its value and the fix."""

import difflib
from collections import defaultdict
from typing import get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from unified_trainer.config.data import DATAFLOW_OPTIONS
from unified_trainer.config.fields import find_leaf, is_section, leaves
from unified_trainer.config.objective import OBJECTIVES
from unified_trainer.config.schema import RunConfig
from unified_trainer.models import AnyModelConfig
from unified_trainer.schema.checking import describe_problem, short_repr
from unified_trainer.utils.errors import suggest

_FAMILIES = [family.model_fields["type"].default for family in get_args(AnyModelConfig)]
_OF_TRL = {"loss_type": "loss", "max_completion_length": "max_tokens", "reward_funcs": "rewards"}
"""Our names for TRL's, in `objective`."""


def explain(error: ValidationError, source: str) -> str:
    """Return the message for all that is wrong with a run's config, which came from `source`."""
    by_field: dict[str, list[ErrorDetails]] = defaultdict(list)
    for finding in error.errors():
        if finding["type"] != "default_factory_not_called":
            by_field[_field_name(finding)].append(finding)
    # A misspelt key is the likely cause of a missing one, so unknown keys come first.
    ordered = sorted(by_field.items(), key=lambda item: item[1][0]["type"] != "extra_forbidden")
    problems = [_describe(name, findings) for name, findings in ordered]
    if len(problems) == 1:
        return f"{source}: {problems[0]}"
    return f"{source} has {len(problems)} problems:\n  " + "\n  ".join(problems)


def _field_name(finding: ErrorDetails) -> str:
    """Return the dotted name of a field, without a list's indices or pydantic's labels for a union."""
    keys = [str(key) for key in finding["loc"]]
    if keys[:1] in (["model"], ["objective"]):
        del keys[1:2]  # Its type
    if finding["type"] == "refused":
        return ".".join([*keys, finding["ctx"]["field"]])
    depth = 1
    while depth < len(keys) and is_section(".".join(keys[:depth])):
        depth += 1
    return ".".join(keys[:depth])


def _describe(name: str, findings: list[ErrorDetails]) -> str:
    first = findings[0]
    value = short_repr(first["input"])
    match first["type"]:
        case "refused":
            return f"`{name}` {first['ctx']['problem']}"
        case "extra_forbidden" | "invalid_key":
            return _unknown_key(name, first)
        case "missing" if name == "model":
            data = "" if "data" in first["input"] else " `data.train` is missing too: name a text file."
            return f"`model` is missing. Set `model.layers`, `model.width` and `model.heads`.{data}"
        case "missing":
            return f"`{name}` is missing. Set it in the config, or pass `{name}=VALUE`."
        case "union_tag_invalid":
            kind = first["ctx"]["tag"][:80]
            fix = (
                f"Choose from: {', '.join(OBJECTIVES)}." if name == "objective" else suggest(kind, _FAMILIES)
            )
            return f"`{name}.type` is {kind!r}, which this version lacks. {fix}"
        case "model_type":
            return f"`{name}` is {value}, but it is a section. Give it fields, as in `{name}.FIELD=VALUE`."
        case "int_parsing_size":
            return f"`{name}` is {value}, which is too large. Lower it."
        case _ if name == "version":
            return f"`version` is {value}, but this release reads version 1. Upgrade unified-trainer."
    return f"`{name}` {describe_problem(first['input'], findings)}"


def _unknown_key(name: str, finding: ErrorDetails) -> str:
    """Return the message for a key that the schema lacks, with the setting that was probably meant."""
    is_known = find_leaf(name) or is_section(name)
    if is_known and len(finding["loc"]) == 1:
        section, key = name.rsplit(".", 1)
        return f"`{name}` is written as one key. In a file, put `{key}` inside the section `{section}`."
    if is_known:
        return f"`{name}` is not a setting of `{finding['loc'][0]}.type: {finding['loc'][1]}`. Remove it."
    section, _, key = name.rpartition(".")
    names = list(dict.fromkeys([*(leaf.name for leaf in leaves()), *RunConfig.model_fields]))
    beside = {other.rpartition(".")[2]: other for other in names if other.rpartition(".")[0] == section}
    anywhere = {other.rpartition(".")[2]: other for other in names} | beside
    anywhere |= {"lr": "optimizer.learning_rate"} | {key: f"data.dataflow.{key}" for key in DATAFLOW_OPTIONS}
    if section == "objective":  # Its names are too short for a loose match.
        own = list(OBJECTIVES[str(finding["loc"][1])].model_fields)
        meant = _OF_TRL.get(key) or next(iter(difflib.get_close_matches(key.lower(), own, 1, 0.75)), None)
        fix = f"Did you mean `objective.{meant}`?" if meant in own else f"Choose from: {', '.join(own)}."
        return f"`{name}` is not a setting. {fix}"
    for candidates, cutoff in ((anywhere, 1.0), (beside, 0.6), (anywhere, 0.7)):
        if nearest := difflib.get_close_matches(key.lower(), candidates, n=1, cutoff=cutoff):
            return f"`{name}` is not a setting. Did you mean `{candidates[nearest[0]]}`?"
    return f"`{name}` is not a setting. " + (f"Choose from: {', '.join(beside)}." if beside else "Remove it.")

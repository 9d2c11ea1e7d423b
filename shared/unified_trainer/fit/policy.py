"""What a trainer saves, keeps and resumes from, unless a call of `fit` says otherwise."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from unified_trainer.dataflow.specs import is_whole_number
from unified_trainer.fit.options import is_path_or_function
from unified_trainer.utils.errors import InputError, check_choice

_SECTIONS = {
    "checkpoint": {"path": "path", "strategy": "strategy", "every": "every"},
    "retention": {"keep_last_n": "keep_last_n"},
    "run_bundle": {"enabled": "bundles", "path": "bundle_path", "config": "bundle_config"},
}


@dataclass(frozen=True)
class Policy:
    path: Any = None
    strategy: str = "latest"
    every: int | None = None
    keep_last_n: int | None = None
    resume: Any = None
    bundles: bool = False
    bundle_path: Any = None
    bundle_config: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        check_choice("`strategy`", self.strategy, ("latest", "best", "every"))
        for name, value in (("every", self.every), ("keep_last_n", self.keep_last_n)):
            if value is not None and not (is_whole_number(value) and value >= 1):
                raise InputError(f"`{name}` is {value!r}. Give a whole number from 1 on, or None.")
        if self.every is not None and self.strategy != "every":
            raise InputError(
                f"`every` has no effect with the strategy {self.strategy!r}. Set that to 'every'."
            )
        if not is_path_or_function(self.path):
            raise InputError(f"The `path` of `checkpoint` is {self.path!r}. Give a path or a function.")
        if not isinstance(self.bundles, bool):
            raise InputError(f"`enabled` is {self.bundles!r}. Give True or False.")
        if self.bundles and not isinstance(self.bundle_path, str | os.PathLike):
            raise InputError(f"The `path` of `run_bundle` is {self.bundle_path!r}. Name the file to write.")

    def changed(self, given: Mapping[str, Any]) -> "Policy":
        """A section that is given replaces the earlier one."""
        values = {name: value for name, value in given.items() if name == "resume"}
        for section in given.keys() & _SECTIONS.keys():
            keys, own = _SECTIONS[section], given[section] or {}
            if not isinstance(own, Mapping):
                raise InputError(f"`{section}` is {own!r}. Give a mapping with any of {', '.join(keys)}.")
            for key in own:
                check_choice(f"key of `{section}`", key, keys)
            values |= {field: own.get(key, getattr(Policy, field)) for key, field in keys.items()}
            if section == "run_bundle":
                values["bundles"] = own.get("enabled", bool(own))
            elif "every" in own:
                values["strategy"] = own.get("strategy", "every")
        return replace(self, **values)

    def under(self, options: Mapping[str, Any]) -> "Policy":
        """With the options that a call has set."""
        policy = replace(self, path=options.get("checkpoint_path", self.path))
        if options.get("save_best"):
            policy = replace(policy, strategy="best", every=None)
        elif "save_best" in options and self.strategy == "best":
            policy = replace(policy, strategy="latest")
        needs_path = {
            "`save_best`": options.get("save_best"),
            "`metadata`": options.get("metadata"),
            "`artifact_policy`": "checkpoint_path" not in options
            and (self.keep_last_n or self.strategy != "latest"),
        }
        for name, is_set in needs_path.items():
            if is_set and policy.path is None and options.get("output_dir") is None:
                raise InputError(
                    f"{name} needs a place for checkpoints. Give `checkpoint_path` or `output_dir`."
                )
        return policy

    def described(self) -> dict[str, Any]:
        sections = {
            section: {key: getattr(self, field) for key, field in keys.items()}
            for section, keys in _SECTIONS.items()
        }
        return sections | {"resume": self.resume}

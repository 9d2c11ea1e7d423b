"""The artifact policy: what a trainer saves, keeps and resumes from, unless a call of `fit` overrides it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from unified_trainer.fit.options import CheckpointPath
from unified_trainer.schema.checking import check_value
from unified_trainer.schema.types import Flag, StrictCount, StrictPath
from unified_trainer.utils.errors import InputError, check_choice

_SECTIONS = {
    "checkpoint": {"path": "path", "strategy": "strategy", "every": "every"},
    "retention": {"keep_last_n": "keep_last_n"},
    "run_bundle": {"enabled": "bundles", "path": "bundle_path", "config": "bundle_config"},
}
"""The field of `ArtifactPolicy` for each key of each argument of `artifact_policy`."""


@dataclass(frozen=True)
class ArtifactPolicy:
    """The arguments of `artifact_policy`, flattened. docs/mlx.md says what each means."""

    path: CheckpointPath = None
    strategy: str = "latest"
    every: StrictCount | None = None
    keep_last_n: StrictCount | None = None
    resume: Any = None
    bundles: Flag = False
    bundle_path: Any = None
    bundle_config: Any = None

    def __post_init__(self) -> None:
        check_choice("`strategy`", self.strategy, ("latest", "best", "every"))
        for section, keys in _SECTIONS.items():
            for key, field in keys.items():
                check_value(f"{section}.{key}", getattr(self, field), ArtifactPolicy.__annotations__[field])
        if self.every is not None and self.strategy != "every":
            raise InputError(
                f"`every` has no effect with the strategy {self.strategy!r}. Set that to 'every'."
            )
        if self.bundles:
            check_value("run_bundle.path", self.bundle_path, StrictPath)

    def with_arguments(self, arguments: Mapping[str, Any]) -> Self:
        """Return a copy in which each given argument of `artifact_policy` replaces the earlier one."""
        values = {name: value for name, value in arguments.items() if name == "resume"}
        for section in arguments.keys() & _SECTIONS.keys():
            keys, given = _SECTIONS[section], arguments[section] or {}
            if not isinstance(given, Mapping):
                raise InputError(f"`{section}` is {given!r}. Give a mapping with any of {', '.join(keys)}.")
            for key in given:
                check_choice(f"key of `{section}`", key, keys)
            values |= {field: given.get(key, getattr(ArtifactPolicy, field)) for key, field in keys.items()}
            if section == "run_bundle":
                values["bundles"] = given.get("enabled", bool(given))
            elif "every" in given:
                values["strategy"] = given.get("strategy", "every")
        return replace(self, **values)

    def for_call(self, options: Mapping[str, Any]) -> Self:
        """Return the policy of one call of `fit`, whose options take precedence."""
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

    def to_dict(self) -> dict[str, Any]:
        """Return the policy as the arguments of `artifact_policy`."""
        sections = {
            section: {key: getattr(self, field) for key, field in keys.items()}
            for section, keys in _SECTIONS.items()
        }
        return sections | {"resume": self.resume}

"""What may differ between a checkpoint's config and that of a run that goes on from it."""

from collections.abc import Callable

from unified_trainer.config.fields import flatten, leaves
from unified_trainer.config.schema import RunConfig
from unified_trainer.config.section import Section
from unified_trainer.errors import InputError
from unified_trainer.models import ModelConfig

BRANCH_ADVICE = "start a branch: choose a new `output_dir` and set `checkpoint.branch_from`"
_FREE_IN_A_BRANCH = (
    "model.dropout",
    "model.context_length",
    "model.rope_theta",
    "model.pretrained",
    "model.custom",
    "model.args",
)
"""A user's model is checked by its tensors, once it is built."""


def check_resume(saved: RunConfig, config: RunConfig) -> None:
    free = {leaf.name for leaf in leaves() if leaf.free}
    if changes := _changes(
        saved, config, lambda name: name not in free and not name.startswith("model.custom")
    ):
        raise InputError(
            f"{config.output_dir} holds a run whose settings differ: {changes}. A continued run must keep "
            f"these. Restore them, or {BRANCH_ADVICE}, or choose a new `output_dir` to start afresh."
        )


def changes_that_need_a_step(saved: RunConfig, config: RunConfig) -> str:
    """What a user may hope to see from a run that is over, but that only further steps would bring."""
    return _changes(saved, config, lambda name: name.startswith(("evaluation.", "loggers", "wandb.")))


def check_branch(parent: RunConfig, config: RunConfig) -> None:
    """A branch may change all but what gives the saved tensors their meaning."""

    def is_fixed(name: str) -> bool:
        return name == "optimizer.name" or (
            name.startswith("model.") and not name.startswith(_FREE_IN_A_BRANCH)
        )

    changes = _changes(parent, config, is_fixed)
    if not changes and _shapes(parent) != _shapes(config):
        changes = _changes(parent, config, lambda name: name == "model.context_length")
    if changes:
        raise InputError(
            f"`checkpoint.branch_from` names a checkpoint whose tensors do not fit this config: {changes}. "
            "Give the branch the parent's values."
        )


def check_pretrained(saved: ModelConfig, model: ModelConfig) -> None:
    """Settings that give no tensor its shape may differ, but for the heads, which give it its meaning."""
    if saved.parameters() != model.parameters() or saved.head_size != model.head_size:
        changes = _changes(
            saved, model, lambda name: name not in ("model.pretrained", "model.dropout"), "model."
        )
        raise InputError(
            f"`model.pretrained` names a model whose tensors do not fit this config: {changes}. Remove these "
            "fields: they follow from it."
        )


def _shapes(config: RunConfig) -> object:
    return None if config.model.type == "custom" else config.model.parameters()


def _changes(old: Section, new: Section, is_fixed: Callable[[str], bool], prefix: str = "") -> str:
    before, after = (flatten(config.model_dump(mode="json"), prefix) for config in (old, new))
    return "; ".join(
        f"`{name}` was {_show(before[name])} and is now {_show(value)}"
        for name, value in after.items()
        if is_fixed(name) and before.get(name, value) != value
    )


def _show(value: object) -> str:
    return "not set" if value is None else str(value)

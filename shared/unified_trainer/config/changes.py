"""What may differ between a checkpoint's config and that of a run that goes on from it."""

from collections.abc import Callable, Collection
from typing import Any

from unified_trainer.config.fields import flatten, leaves
from unified_trainer.config.schema import RunConfig
from unified_trainer.models import AnyModelConfig, ModelConfig, TextModelConfig
from unified_trainer.models.lora import LoraConfig
from unified_trainer.schema.section import Section
from unified_trainer.utils.errors import InputError

BRANCH_ADVICE = "start a branch: choose a new `output_dir` and set `checkpoint.branch_from`"
_FREE_IN_A_BRANCH = (
    "model.dropout",
    "model.balance_weight",
    "model.context_length",
    "model.rope_theta",
    "model.pretrained",
    "model.revision",
    "model.rope_scaling",
    "model.frozen_dtype",
    "model.lora.dropout",
    "model.trust_code",
    "model.custom",
    "model.args",
)
"""The model's fields that a branch may change. A user's model is checked by its tensors, once built."""


def check_resume(saved: RunConfig, config: RunConfig, where: str | None = None) -> None:
    free = {leaf.name for leaf in leaves() if leaf.free}
    if saved.model.has_adapter:  # The base is known by its fingerprint.
        free |= {"model.pretrained", "model.revision"}
    if saved.objective.type == "grpo" and saved.model.pretrained:  # It only limits the prompts.
        free.add("data.seq_len")
    if not all(getattr(one.objective, "reference", None) for one in (saved, config)):
        free.discard("objective.reference")  # A named one is known by its fingerprint.
    if changes := _changes(
        saved, config, lambda name: name not in free and not name.startswith("model.custom")
    ):
        other_ways = f"or {BRANCH_ADVICE}, or choose a new `output_dir` to start afresh"
        if where:
            other_ways = "or choose a new `checkpoint.mirror`, as a branch or any other new run needs"
        raise InputError(
            f"{where or config.output_dir} holds a run whose settings differ: {changes}. A continued run "
            f"must keep these. Restore them, {other_ways}."
        )


def changes_that_need_a_step(saved: RunConfig, config: RunConfig) -> str:
    """Describe the changes that a user may hope to see in a finished run, but that need further steps."""
    return _changes(saved, config, lambda name: name.startswith(("evaluation.", "loggers", "wandb.")))


def changes_in(saved: RunConfig, config: RunConfig, names: Collection[str]) -> str:
    """Describe how these fields differ, or return an empty text."""
    return _changes(saved, config, names.__contains__)


def check_branch(parent: RunConfig, config: RunConfig) -> None:
    """Refuse a change to what gives the saved tensors their meaning. A branch may change all else."""

    def is_fixed(name: str) -> bool:
        return name in ("optimizer.name", "optimizer.adamw_layers") or (
            name.startswith("model.") and not name.startswith(_FREE_IN_A_BRANCH)
        )

    changes = _changes(parent, config, is_fixed)
    if not changes and _shapes(parent.model) != _shapes(config.model):
        changes = _changes(parent, config, lambda name: name == "model.context_length")
    if changes:
        raise InputError(
            f"`checkpoint.branch_from` names a checkpoint whose tensors do not fit this config: {changes}. "
            "Give the branch the parent's values."
        )


def check_pretrained(
    saved: TextModelConfig, model: TextModelConfig, fix: str = "Remove these fields: they follow from it."
) -> None:
    """Refuse settings that change the shapes of the pretrained tensors, or the size of their heads."""
    if getattr(model, "state_tuning", False):  # It adds the states that the pretrained model lacks.
        saved = saved.model_copy(update={"initial_state": True})
    if _shapes(saved) != _shapes(model):
        free: tuple[str, ...] = ("model.pretrained", "model.dropout", "model.revision", "model.lora")
        free += ("model.frozen_dtype", "model.quantization", "model.state_tuning")
        changes = _changes(saved, model, lambda name: not name.startswith(free), "model.")
        raise InputError(
            f"`model.pretrained` names a model whose tensors do not fit this config: {changes}. {fix}"
        )


def _shapes(model: AnyModelConfig) -> object:
    if isinstance(model, ModelConfig):
        return model.parameters(), [block.mixer.head_size for block in model.architecture().blocks]
    return None if model.type == "custom" else model.vocab_size


def _changes(old: Section, new: Section, is_fixed: Callable[[str], bool], prefix: str = "") -> str:
    before, after = (flatten(config.model_dump(mode="json"), prefix) for config in (old, new))
    for values in (before, after):  # A section that may be null
        for section in ("model.lora", "model.rope_scaling", "model.quantization"):
            values.setdefault(section, "set" if any(name.startswith(section) for name in values) else None)
        values["data.overlong"] = values.get("data.overlong") or "drop"  # Either way, the rows are the same.
        for task in values.get("evaluation.tasks", ()):
            del task["path"]  # It follows the working folder.
    _align_adapters(before, after, *(getattr(getattr(x, "model", x), "lora", None) for x in (old, new)))
    return "; ".join(
        f"`{name}` was {_show(before[name])} and is now {_show(value)}"
        for name, value in after.items()
        if is_fixed(name) and before.get(name, value) != value
    )


def _align_adapters(
    before: dict[str, Any], after: dict[str, Any], old: LoraConfig | None, new: LoraConfig | None
) -> None:
    """Remove the differences between two ways of writing one adapter."""
    if not (old and new):
        return
    one, other = old.in_plain_terms(), new.in_plain_terms()
    if (one.variant, one.alpha) == (other.variant, other.alpha):
        del after["model.lora.alpha"], after["model.lora.variant"]
    before["model.lora.train_tokens"] = before["model.lora.train_tokens"] or []
    if new.train_tokens is None:  # The stored ones hold.
        del after["model.lora.train_tokens"]


def _show(value: object) -> str:
    return "not set" if value is None else str(value)

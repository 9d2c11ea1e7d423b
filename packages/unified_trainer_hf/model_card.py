"""The `README.md` of an export. It is meant to be published, so it names no folder, host or key."""

import io
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from unified_trainer.checkpoint.run_folder import step_of
from unified_trainer.config.schema import RunConfig
from unified_trainer.loggers.files import read_rows
from unified_trainer.model_io.export import Export
from unified_trainer.model_io.loading import CheckpointModel

_HUB_NAME = re.compile(r"([A-Za-z0-9][\w.-]*/)?[A-Za-z0-9][\w.-]*", re.ASCII)
_DATA_SETTINGS = {
    *("seq_len", "packing", "overlong", "validation_fraction", "chat_template_kwargs", "chat_date"),
    *("prompt_field", "response_field", "prompt_template", "response_template"),
}
"""The fields of `data` that are shown. Others may hold a path."""
_MEASURES = {
    "next_token": ("eval_loss", "cross-entropy"),
    "dpo": ("eval_loss", "DPO loss"),
    "distill": ("eval_cross_entropy", "cross-entropy"),
    "grpo": ("eval_reward", "mean reward"),
}
"""For an objective, the key in the log that the card reports, and what it is."""
_LIBRARY_NAMES = {None: "transformers", "PEFT": "peft", "mlx-lm": "mlx"}


def model_card(job: Export, *, adapter_for: str | None = None) -> str:
    saved = job.saved
    hub_name = saved.hub_name if saved.hub_name and _HUB_NAME.fullmatch(saved.hub_name) else None
    header = [f"base_model: {json.dumps(hub_name)}"] if hub_name else []
    header += [f"library_name: {_LIBRARY_NAMES[adapter_for]}", "pipeline_tag: text-generation"]
    parts = ["\n".join(["---", *header, "---"]), "# Model card", _summary(job, hub_name, adapter_for)]
    if isinstance(saved, CheckpointModel) and saved.run:
        parts += ["## Held-out loss", _held_out_loss(saved, saved.run, job)]
        parts += ["## Settings", _code_block(_settings(saved.run, hub_name))]
    return "\n\n".join(parts) + "\n"


def _summary(job: Export, hub_name: str | None, adapter_for: str | None) -> str:
    saved = job.saved
    if adapter_for:
        kind = f"a LoRA adapter for {adapter_for}"
    else:
        kind = "a model with a LoRA adapter merged in" if saved.is_adapter else "a whole model"
    lines = [f"This is {kind}, in {job.dtype}, exported by unified-trainer."]
    if isinstance(saved, CheckpointModel):
        weights = "a moving average of the weights" if job.ema else "the weights"
        lines.append(f"It has {weights} after step {saved.checkpoint.manifest.step}.")
    base = saved.base or saved
    if hub_name:
        commit = f", commit `{base.commit}`" if base.commit else ""
        lines.append(f"It descends from `{hub_name}`{commit}.")
    elif saved.run and saved.run.model.pretrained is None:
        lines.append("It was trained from scratch.")
    if saved.base and (saved.config.quantization or saved.base.packed_formats()):
        lines.append("The adapter was trained on a quantized base.")
    return " ".join(lines)


def _held_out_loss(saved: CheckpointModel, run: RunConfig, job: Export) -> str:
    """Report the latest evaluation up to the checkpoint's step."""
    step, best = saved.checkpoint.manifest.step, saved.checkpoint.manifest.loop.best
    key, measure = _MEASURES.get(run.objective.type, ("eval_loss", f"{run.objective.type} loss"))
    losses: dict[int, float] = {}
    if best and best.metric == key and best.step is not None and best.value is not None:
        losses[best.step] = best.value  # A checkpoint that has left its run knows only this one.
    if step_of(saved.path.resolve().name) == step:
        with suppress(OSError):
            for row in read_rows(saved.path.resolve().parent):
                if row["step"] <= step and isinstance(loss := row.get(key), float):
                    losses[row["step"]] = loss
    if not losses:
        return "No evaluation up to this step is on record."
    at = max(losses)
    lines = [f"In training's rows, the validation data's {measure} was {losses[at]:.4f} at step {at}."]
    if job.ema:
        what = "reward" if key == "eval_reward" else "loss"
        lines.append(f"That is the {what} of the weights in training, not of their average.")
    if job.dtype != "float32":
        lines.append(f"It was measured before the weights were rounded to {job.dtype}.")
    return " ".join(lines)


def _settings(run: RunConfig, hub_name: str | None) -> dict[str, Any]:
    """Return what decided the weights. Of a file or a folder, only the name is given."""
    shown = run.model_dump(mode="json", include={"seed", "model", "optimizer", "training"}, exclude_none=True)
    if pretrained := run.model.pretrained:
        shown["model"]["pretrained"] = hub_name if pretrained.as_posix() == hub_name else _name(pretrained)
    if run.objective.type != "next_token":
        shown["objective"] = run.objective.model_dump(mode="json", exclude_none=True, exclude={"args"})
        shown["objective"] |= {name: _name(value) for name, value in run.objective if isinstance(value, Path)}
    data = {
        role: [_name(source.path) for source in run.data.sources(role)] for role in ("train", "validation")
    }
    data |= run.data.model_dump(mode="json", include=_DATA_SETTINGS)
    return shown | {"data": {name: value for name, value in data.items() if value not in (None, [], {})}}


def _name(path: Path) -> str:
    return path.name.partition("?")[0]  # The query of an address may hold a key.


def _code_block(settings: Mapping[str, Any]) -> str:
    """Return YAML inside a fence that none of the user's text can close."""
    YAML().dump(dict(settings), stream := io.StringIO())
    text = stream.getvalue()
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}"

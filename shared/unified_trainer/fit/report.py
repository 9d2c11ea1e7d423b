"""What `fit_report` returns."""

from typing import Any

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.fit.bundle import json_safe
from unified_trainer.fit.options import FitOptions
from unified_trainer.fit.policy import Policy
from unified_trainer.loggers.tables import Record, html_table
from unified_trainer.loop.plan import ENDLESS, LoopState


class Report(Record):
    """Strict JSON. A notebook displays its outcome and its epochs as tables."""

    def _repr_html_(self) -> str:
        outcome = {
            key: self[key] for key in ("monitor_name", "best_metric", "epochs_completed", "stopped_early")
        }
        return html_table([outcome]) + html_table([_flat(row) for row in self["epochs"]])


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    losses = {key: row[key] for key in ("epoch", "epoch_loss", "val_loss")}
    validation = {f"val_{name}": value for name, value in row.get("val_metrics", {}).items()}
    return (
        losses
        | row.get("metrics", {})
        | validation
        | {key: row[key] for key in ("monitor_value", "improved")}
    )


def make_report(
    options: FitOptions,
    policy: Policy,
    monitor_name: str,
    source: Checkpoint | None,
    state: LoopState,
    rows: list[dict[str, Any]],
    losses: list[float],
    skipped_steps: int,
) -> Report:
    assert state.best is not None
    start, completed = source.manifest.data.position.epoch if source else 0, state.position.epoch
    has_reached_end = completed >= (ENDLESS if options.last_epoch is None else options.last_epoch)
    has_reached_end |= state.step >= (options.max_steps or ENDLESS)
    report = {
        "losses": losses,
        "losses_kept": options.keep_losses,
        "epochs": rows,
        "monitor_name": monitor_name,
        "best_metric": state.best.value,
        "stopped_early": not has_reached_end,
        "epochs_target": options.last_epoch,
        "epochs_ran": len(rows),
        "epochs_completed": completed,
        "start_epoch": start,
        "resume_from": source and str(source.path),
        "resumed_from_epoch": start - 1 if source else None,
        "artifact_policy": policy.described(),
    }
    if options.max_steps:
        report["steps"] = state.step
    if skipped_steps:
        report["skipped_steps"] = skipped_steps
    return Report(json_safe(report))

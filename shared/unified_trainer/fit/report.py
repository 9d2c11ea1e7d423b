"""The report that `fit_report` returns."""

from typing import Any

from unified_trainer.fit.bundle import json_safe
from unified_trainer.fit.call import FitCall
from unified_trainer.loggers.tables import Record, html_table
from unified_trainer.loop.plan import ENDLESS, LoopState


class Report(Record):
    """A report in strict JSON. A notebook displays its summary and its epochs as tables."""

    def _repr_html_(self) -> str:
        keys = ("monitor_name", "best_metric", "epochs_completed", "stopped_early")
        summary = {key: self[key] for key in keys}
        return html_table([summary]) + html_table([_flat(row) for row in self["epochs"]])


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    losses = {key: row[key] for key in ("epoch", "epoch_loss", "val_loss")}
    validation = {f"val_{name}": value for name, value in row.get("val_metrics", {}).items()}
    monitor = {key: row[key] for key in ("monitor_value", "improved")}
    return losses | row.get("metrics", {}) | validation | monitor


def make_report(call: FitCall, state: LoopState, rows: list[dict[str, Any]], losses: list[float]) -> Report:
    assert state.best is not None
    options, source = call.options, call.source
    start, completed = call.first_epoch, state.position.epoch
    has_reached_end = completed >= (ENDLESS if options.last_epoch is None else options.last_epoch)
    has_reached_end |= state.step >= (options.max_steps or ENDLESS)
    report = {
        "losses": losses,
        "losses_kept": options.keep_losses,
        "epochs": rows,
        "monitor_name": call.monitor.name,
        "best_metric": state.best.value,
        "stopped_early": not has_reached_end,
        "epochs_target": options.last_epoch,
        "epochs_ran": len(rows),
        "epochs_completed": completed,
        "start_epoch": start,
        "resume_from": source and str(source.path),
        "resumed_from_epoch": start - 1 if source else None,
        "artifact_policy": call.policy.to_dict(),
    }
    if options.max_steps:
        report["steps"] = state.step
    if skipped_steps := state.step - call.learner.read_counters().updates:
        report["skipped_steps"] = skipped_steps
    return Report(json_safe(report))

"""Keeps track of the checkpoints of `fit`, which may lie at any paths. Each one stores the list so far."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from unified_trainer.checkpoint.folder import Checkpoint, foreign_names
from unified_trainer.checkpoint.manifest import MANIFEST, DamagedCheckpoint
from unified_trainer.checkpoint.retention import Retention
from unified_trainer.checkpoint.run_folder import set_aside
from unified_trainer.checkpoint.values import decode
from unified_trainer.loop.best import Best
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.files import remove_folder

log = logging.getLogger(__name__)

FIT = "fit"
"""The name of `fit` in a checkpoint."""

Entry = dict[str, Any]
"""The record of one checkpoint: its path template's fields, its `step`, and a `serial` that only grows.

A save on a signal also has `interrupted`, and `aside` if it lies beside the template's path.
"""


def entries_of(checkpoint: Checkpoint) -> list[Entry]:
    """Return the entries of the checkpoints that the run had at this save, with this one's last."""
    return decode(checkpoint.trainer_state(FIT)["line"])


class Ledger(ABC):
    """A `CheckpointStore` that replaces or removes only the checkpoints in its `entries`."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.moved: dict[Path, Path] = {}
        """The new paths of an earlier run's checkpoints, which lay in this one's way."""
        self._paths: dict[int, Path] = {}

    @abstractmethod
    def path_of(self, entry: Mapping[str, Any]) -> Path: ...

    @abstractmethod
    def scan(self) -> Iterator[Checkpoint]:
        """Yield the checkpoints of any run that lie where `path_of` puts them."""

    def check_first_save(self, epoch: int) -> None:
        """Refuse, before the first step, a path at which the first save would fail."""
        return

    def add(self, path: Path, values: Mapping[str, Any]) -> None:
        """Record the checkpoint that is about to be saved. Another run's at its path is set aside."""
        serial = max(time.time_ns(), self.entries[-1]["serial"] + 1 if self.entries else 0)
        replaced = _serial(Checkpoint(path)) if (path / MANIFEST).exists() else None
        kept = [entry for entry in self.entries if entry["serial"] != replaced]
        if replaced is not None and len(kept) == len(self.entries):
            earlier = path.resolve()
            self.moved[earlier] = set_aside(earlier, "earlier", f"{path} is not of this run")
        self._paths[serial] = path
        self.entries = [*kept, {**values, "serial": serial}]

    def newest_intact(self) -> Checkpoint | None:
        """Return the intact checkpoint that was written last. If all are damaged, that is an error."""
        found = sorted(self.scan(), key=_serial)
        for checkpoint in reversed(found):
            try:
                checkpoint.verify()
                return checkpoint
            except DamagedCheckpoint as damage:
                if checkpoint is found[0]:
                    raise
                log.warning("%s is damaged: %s. Trying the one before it.", checkpoint.path, damage.reason)
        return None

    def best(self) -> Checkpoint | None:
        """Return the best checkpoint that is left of the latest run."""
        newest = max(self.scan(), key=_serial, default=None)
        if newest is None:
            return None
        entries = entries_of(newest)
        left = {entry["serial"]: checkpoint for entry in entries if (checkpoint := self._open(entry))}
        candidates = [entry for entry in entries if entry["serial"] in left]
        serial = _best_serial(candidates, newest.manifest.loop.best)
        if serial is not None:
            return left[serial]
        return newest if entries[-1].get("interrupted") else None  # It is all that the run has left.

    def prune(self, best: Best | None, retention: Retention, up_to: float) -> list[int]:
        """Remove the checkpoints of earlier interruptions, and those beyond the limit besides the best."""
        for entry in self.entries[:-1]:
            if entry.get("interrupted"):
                self._remove(entry)
        if retention.limit is not None and not self.entries[-1].get("interrupted"):
            spared = _best_serial(self.entries, best)
            for entry in self.entries[: -retention.limit]:
                if entry["serial"] != spared:
                    self._remove(entry)
        return [entry.get("step", 0) for entry in self.entries]

    def _open(self, entry: Entry) -> Checkpoint | None:
        with suppress(InputError, OSError):
            checkpoint = Checkpoint(self._paths.get(entry["serial"]) or self.path_of(entry))
            if _serial(checkpoint) == entry["serial"]:
                return checkpoint
        return None

    def _remove(self, entry: Entry) -> None:
        """Remove a checkpoint, but no file that a user has put into it."""
        self.entries.remove(entry)
        if (checkpoint := self._open(entry)) is None:
            return
        if foreign_names(checkpoint.path):
            for name in (MANIFEST, *checkpoint.manifest.files):
                (checkpoint.path / name).unlink(missing_ok=True)
        else:
            remove_folder(checkpoint.path)


def _serial(checkpoint: Checkpoint) -> int:
    return entries_of(checkpoint)[-1]["serial"]


def _best_serial(entries: list[Entry], like: Best | None) -> int | None:
    assert like is not None
    best = Best.of(like.metric, like.greater_is_better)
    for entry in entries:
        best = best.after(entry["serial"], {best.metric: entry["monitor"]})
    return best.step

"""The checkpoints of `fit`, which lie wherever a user's template puts them."""

import glob
import logging
import os
import string
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from unified_trainer.checkpoint.folder import Checkpoint, foreign_names
from unified_trainer.checkpoint.manifest import MANIFEST, DamagedCheckpoint
from unified_trainer.checkpoint.retention import steps_to_remove
from unified_trainer.checkpoint.values import decode
from unified_trainer.config.section import as_user_path
from unified_trainer.dataflow.callables import with_dict
from unified_trainer.disk import remove_folder, replaced_path, undo_half_replacement
from unified_trainer.errors import InputError, check_choice
from unified_trainer.loop.best import Best

log = logging.getLogger(__name__)

NAME = "fit"
KEYS = ("epoch", "next_epoch", "monitor", "monitor_name", "epoch_loss", "improved")

Entry = dict[str, Any]
"""A checkpoint's values for `KEYS`, and a `serial` that grows with each save and tells it from any other.

One that a signal asked for also has `interrupted`, and `aside` if it lies beside the template's path.
"""


def entries_of(checkpoint: Checkpoint) -> list[Entry]:
    """Of the checkpoints that its run still had, with itself last."""
    return decode(checkpoint.trainer_state(NAME)["line"])


class Shelf:
    """Only checkpoints of this run's own `line` are ever removed, and never a file that they do not list."""

    def __init__(self, template: Any, monitor_name: str, epochs: int) -> None:
        self.line: list[Entry] = []
        self._monitor_name, self._epochs = monitor_name, epochs
        self._written: dict[int, Path] = {}
        self._is_template = not callable(template)
        if callable(template):
            self._render = with_dict(template, KEYS, "`checkpoint_path`")
            return
        text = os.fspath(template)
        self._render = text.format_map
        try:
            for _, field, _, _ in string.Formatter().parse(text):
                check_choice("field in `checkpoint_path`", KEYS[0] if field is None else field, KEYS)
            self.path_of(self._probe(0))
        except InputError:
            raise
        except (ValueError, KeyError, IndexError) as error:
            raise InputError(f"`checkpoint_path` is {text!r}, which cannot be filled in: {error}.") from None

    def check_first(self, epoch: int) -> None:
        """A function is not asked early: it may count on its calls."""
        if self._is_template:
            _check_replaceable(self.path_of(self._probe(epoch)))

    def path_of(self, entry: Mapping[str, Any]) -> Path:
        path = self._render({key: entry[key] for key in KEYS})
        if not isinstance(path, str | os.PathLike) or path == "":
            raise InputError(f"`checkpoint_path` gave {path!r}. Return the path of a folder.")
        path = as_user_path(Path(path))
        return path.with_name(f"{path.name}-interrupted") if entry.get("aside") else path

    def place(self, values: Mapping[str, Any]) -> tuple[Path, list[Entry]]:
        """Where to save, and the line that the save ends."""
        path = self.path_of(values)
        _check_replaceable(path)
        serial = max(time.time_ns(), self.line[-1]["serial"] + 1 if self.line else 0)
        replaced = entries_of(Checkpoint(path))[-1]["serial"] if (path / MANIFEST).exists() else None
        self._written[serial] = path
        kept = [entry for entry in self.line if entry["serial"] != replaced]
        return path, [*kept, {**values, "serial": serial}]

    def prune(self, best: Best, keep_last_n: int | None) -> None:
        for entry in [entry for entry in self.line[:-1] if entry.get("interrupted")]:
            self.line.remove(entry)
            if checkpoint := self._open(entry):
                _remove(checkpoint)
        if keep_last_n is None or self.line[-1].get("interrupted"):
            return
        by_epoch = {entry["epoch"]: entry for entry in self.line}
        spared = _best_epoch(self.line, best)
        for epoch in steps_to_remove(by_epoch, best=spared, limit=keep_last_n, best_counts=False):
            self.line.remove(by_epoch[epoch])
            if checkpoint := self._open(by_epoch[epoch]):
                _remove(checkpoint)

    def find(self, which: str, best: Best) -> Checkpoint | None:
        """`latest` is the one written last, and `best` the best that its run has left."""
        found = sorted(self._all(), key=lambda checkpoint: entries_of(checkpoint)[-1]["serial"])
        if which == "best" and found:
            line = {entry["epoch"]: (entry, self._open(entry)) for entry in entries_of(found[-1])}
            epoch = _best_epoch([entry for entry, checkpoint in line.values() if checkpoint], best)
            if epoch is None and entries_of(found[-1])[-1].get("interrupted"):
                return found[-1]  # It is all that the run has left.
            return None if epoch is None else line[epoch][1]
        for checkpoint in reversed(found):
            try:
                checkpoint.verify()
            except DamagedCheckpoint as damage:
                if checkpoint is found[0]:
                    raise
                log.warning("%s is damaged: %s. Trying the one before it.", checkpoint.path, damage.reason)
            else:
                return checkpoint
        return None

    def _open(self, entry: Entry) -> Checkpoint | None:
        with suppress(InputError, OSError):
            checkpoint = Checkpoint(self._written.get(entry["serial"]) or self.path_of(entry))
            if entries_of(checkpoint)[-1]["serial"] == entry["serial"]:
                return checkpoint
        return None

    def _all(self) -> Iterator[Checkpoint]:
        """Those that lie where the template would put them, given what they say of themselves."""
        epochs = {0, 1, self._epochs // 2, max(0, self._epochs - 1)}
        one, *others = (self.path_of(self._probe(epoch)).absolute() for epoch in sorted(epochs))
        columns = zip(one.parts, *(other.parts for other in others), strict=False)
        parts = [glob.escape(column[0]) if len(set(column)) == 1 else "*" for column in columns]
        root, folders = Path(one.anchor), Path(*parts[1:-1])
        for half in root.glob(str(replaced_path(folders / "*"))):
            undo_half_replacement(half.with_name(half.name[1:].rpartition(".")[0]))
        found = False
        for manifest in root.glob(str(folders / "*" / MANIFEST)):
            with suppress(InputError, OSError):
                entry = entries_of(Checkpoint(manifest.parent))[-1] | {"monitor_name": self._monitor_name}
                if (path := self.path_of(entry)).resolve() == manifest.parent.resolve():
                    found = True
                    yield Checkpoint(path)
        if not found and (one / MANIFEST).exists():
            entries_of(Checkpoint(one))  # Says what is wrong with it.

    def _probe(self, epoch: int) -> dict[str, Any]:
        values = (epoch, epoch + 1, epoch + 0.25, self._monitor_name, epoch + 0.25, not epoch)
        return dict(zip(KEYS, values, strict=True))


def _remove(checkpoint: Checkpoint) -> None:
    if not foreign_names(checkpoint.path):
        remove_folder(checkpoint.path)
        return
    for name in (MANIFEST, *checkpoint.manifest.files):
        (checkpoint.path / name).unlink(missing_ok=True)


def _best_epoch(line: list[Entry], like: Best) -> int | None:
    best = Best.of(like.metric, like.greater_is_better)
    for entry in line:
        best = best.after(entry["epoch"], {best.metric: entry["monitor"]})
    return best.step


def _check_replaceable(path: Path) -> None:
    undo_half_replacement(path)
    nearest = next(one for one in (path, *path.absolute().parents) if one.exists())
    if not nearest.is_dir():
        raise InputError(
            f"`checkpoint_path`: {nearest} is a file, but a checkpoint is a folder. Name another."
        )
    if path.resolve() in (Path.cwd(), *Path.cwd().parents):
        raise InputError(
            f"`checkpoint_path`: a save would replace the working folder. Try {path / 'checkpoint'}."
        )
    if nearest == path and any(path.iterdir()):
        with suppress(InputError):
            entries_of(Checkpoint(path))
            return
        raise InputError(
            f"`checkpoint_path`: {path} holds files, but no checkpoint of `fit`, and a save would replace "
            f"it. Name a folder of its own, such as {path / 'epoch-{epoch}'}."
        )

"""The checkpoints of `fit`, which lie in its `output_dir` or wherever a template puts them."""

import glob
import logging
import os
import string
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from unified_trainer.checkpoint.folder import Checkpoint, foreign_names
from unified_trainer.checkpoint.manifest import MANIFEST, DamagedCheckpoint
from unified_trainer.checkpoint.retention import steps_to_remove
from unified_trainer.checkpoint.run_folder import set_aside
from unified_trainer.checkpoint.values import decode
from unified_trainer.fit.folder import NAME, FitFolder
from unified_trainer.loop.best import Best
from unified_trainer.schema.types import as_user_path
from unified_trainer.utils.callables import with_dict
from unified_trainer.utils.errors import InputError, check_choice
from unified_trainer.utils.files import remove_folder, replaced_path, undo_half_replacement

log = logging.getLogger(__name__)

KEYS = ("epoch", "next_epoch", "monitor", "monitor_name", "epoch_loss", "improved")

Entry = dict[str, Any]
"""A checkpoint's values for `KEYS`, its `step`, and a `serial` that is its own and grows with each save.

One that a signal asked for also has `interrupted`, and `aside` if it lies beside the template's path.
"""


def entries_of(checkpoint: Checkpoint) -> list[Entry]:
    """Of the checkpoints that its run still had, with itself last."""
    return decode(checkpoint.trainer_state(NAME)["line"])


class Shelf(ABC):
    """Only checkpoints of this run's own `line` are ever replaced or removed, and no file of a user's."""

    def __init__(self) -> None:
        self.line: list[Entry] = []
        self.moved: dict[Path, Path] = {}
        """Where the checkpoints of an earlier run went, which lay in this one's way."""
        self._written: dict[int, Path] = {}

    @abstractmethod
    def path_of(self, entry: Mapping[str, Any]) -> Path: ...

    @abstractmethod
    def _all(self) -> Iterator[Checkpoint]: ...

    @abstractmethod
    def check_first(self, epoch: int) -> None:
        """Refuse, before the first step, a place where the first save would fail."""

    def place(self, values: Mapping[str, Any]) -> tuple[Path, list[Entry]]:
        """Where to save, and the line that the save ends."""
        path = self.path_of(values)
        _check_replaceable(path)
        serial = max(time.time_ns(), self.line[-1]["serial"] + 1 if self.line else 0)
        replaced = entries_of(Checkpoint(path))[-1]["serial"] if (path / MANIFEST).exists() else None
        if replaced is not None and all(entry["serial"] != replaced for entry in self.line):
            earlier = path.resolve()
            self.moved[earlier] = earlier.with_name(set_aside(earlier, "earlier"))
            log.warning("%s is not of this run. Renamed it to %s.", path, self.moved[earlier].name)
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
        by_serial = {entry["serial"]: entry for entry in self.line}
        spared = _best_serial(self.line, best)
        for serial in steps_to_remove(by_serial, best=spared, limit=keep_last_n, best_counts=False):
            self.line.remove(by_serial[serial])
            if checkpoint := self._open(by_serial[serial]):
                _remove(checkpoint)

    def find(self, which: str) -> Checkpoint | None:
        """Return `latest`, the one written last, or `best`, the best that its run has left."""
        found = sorted(self._all(), key=lambda checkpoint: entries_of(checkpoint)[-1]["serial"])
        if which == "best" and found and (best := found[-1].manifest.loop.best):
            line = entries_of(found[-1])
            left = {entry["serial"]: checkpoint for entry in line if (checkpoint := self._open(entry))}
            serial = _best_serial([entry for entry in line if entry["serial"] in left], best)
            if serial is None and line[-1].get("interrupted"):
                return found[-1]  # It is all that the run has left.
            return None if serial is None else left[serial]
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


class FolderShelf(Shelf):
    """Checkpoints named `checkpoint-<step>`, in an `output_dir`."""

    def __init__(self, folder: FitFolder) -> None:
        super().__init__()
        self._folder = folder

    def path_of(self, entry: Mapping[str, Any]) -> Path:
        return self._folder.checkpoint_path(entry.get("step", 0))

    def check_first(self, epoch: int) -> None:
        """The folder has checked itself."""

    def _all(self) -> Iterator[Checkpoint]:
        for step in self._folder.saved_steps():
            try:
                yield Checkpoint(self._folder.checkpoint_path(step))
            except DamagedCheckpoint:
                self._folder.whole(step)  # It says so, and sets the checkpoint aside.


class TemplateShelf(Shelf):
    """Checkpoints that lie wherever a format string or a function puts them."""

    def __init__(self, template: Any, monitor_name: str | None, epochs: int) -> None:
        super().__init__()
        self._monitor_name, self._epochs = monitor_name, epochs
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
                entry = entries_of(Checkpoint(manifest.parent))[-1]
                entry |= {"monitor_name": self._monitor_name or entry["monitor_name"]}
                if (path := self.path_of(entry)).resolve() == manifest.parent.resolve():
                    found = True
                    yield Checkpoint(path)
        if not found and (one / MANIFEST).exists():
            entries_of(Checkpoint(one))  # Says what is wrong with it.

    def _probe(self, epoch: int) -> dict[str, Any]:
        name = self._monitor_name or ("val_loss" if epoch else "epoch_loss")
        values = (epoch, epoch + 1, epoch + 0.25, name, epoch + 0.25, not epoch)
        return dict(zip(KEYS, values, strict=True))


def _remove(checkpoint: Checkpoint) -> None:
    if not foreign_names(checkpoint.path):
        remove_folder(checkpoint.path)
        return
    for name in (MANIFEST, *checkpoint.manifest.files):
        (checkpoint.path / name).unlink(missing_ok=True)


def _best_serial(line: list[Entry], like: Best) -> int | None:
    best = Best.of(like.metric, like.greater_is_better)
    for entry in line:
        best = best.after(entry["serial"], {best.metric: entry["monitor"]})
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

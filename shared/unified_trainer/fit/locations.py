"""Where `fit` saves its checkpoints, by `output_dir` or `checkpoint_path`, and which one it resumes."""

import glob
import hashlib
import logging
import os
import string
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.ledger import FIT, Ledger, entries_of
from unified_trainer.checkpoint.manager import CheckpointManager
from unified_trainer.checkpoint.manifest import MANIFEST, DamagedCheckpoint
from unified_trainer.checkpoint.retention import Retention
from unified_trainer.checkpoint.run_folder import RunFolder, checkpoint_name, open_intact
from unified_trainer.fit.options import ArtifactPolicy, FitOptions
from unified_trainer.fit.report import checkpoint_of
from unified_trainer.loggers.earlier import keep_logs_aside
from unified_trainer.loggers.files import METRICS, METRICS_CSV, read_rows
from unified_trainer.loggers.starts import STARTS
from unified_trainer.schema.types import as_user_path
from unified_trainer.utils.errors import InputError, check_choice, quoted
from unified_trainer.utils.files import replaced_path, restore_replaced_folder
from unified_trainer.utils.user_code import bind_dict

log = logging.getLogger(__name__)

_FIELDS = ("epoch", "next_epoch", "monitor", "monitor_name", "epoch_loss", "improved")

Manager = CheckpointManager[Ledger]


class TrainerFolder(RunFolder):
    """A trainer's `output_dir`. A link, or a folder without a manifest, is never counted or touched."""

    def saved_steps(self) -> list[int]:
        paths = {step: self.checkpoint_path(step) for step in super().saved_steps()}
        return [step for step, path in paths.items() if (path / MANIFEST).exists() and not path.is_symlink()]

    def refuse_foreign_files(self) -> None:
        file = self.path / METRICS
        is_foreign = file.is_file() and file.stat().st_size and not (self.path / STARTS).exists()
        if is_foreign and "backend" not in next(read_rows(self.path), {}):
            raise InputError(f"`output_dir` holds {file}, which a run would replace. Choose another folder.")


class FitFolder(TrainerFolder):
    """The `output_dir` of `fit`, which takes over only a folder that `fit` has written."""

    def refuse_foreign_files(self) -> None:
        super().refuse_foreign_files()
        if (self.path / MANIFEST).exists():
            raise InputError(
                f"`output_dir`: {self.path} is a checkpoint. Name the folder around it, or another."
            )
        newest = self.newest_manifest()
        if newest and not (newest.trainer and newest.trainer.name == FIT):
            raise InputError(
                f"`output_dir`: {self.path} holds a run that `fit` did not write. Choose another."
            )
        table = self.path / METRICS_CSV
        if table.exists() and not (self.path / METRICS).exists():
            raise InputError(f"`output_dir` holds {table}, which a run would replace. Choose another folder.")

    def log_identity(self) -> str | None:
        """Return a hash of the first row, whose timings no other run has, or None before there is one."""
        row = next(read_rows(self.path), None) if (self.path / METRICS).is_file() else None
        return hashlib.sha256(repr(row).encode()).hexdigest()[:16] if row else None

    def make_room(self, source: Checkpoint | None) -> dict[Path, Path]:
        """Set aside what a run that starts from `source` would overwrite, and return what went where."""
        steps = self.saved_steps()
        has_its_logs = source and not steps and source.trainer_state(FIT).get("log") == self.log_identity()
        if source and (has_its_logs or source.path.resolve().parent == self.path.resolve()):
            self.supersede_after(source.manifest.step)
            return {}
        names = [checkpoint_name(step) for step in steps]
        aside = keep_logs_aside(self.path, names)
        return {(self.path / name).resolve(): aside / name for name in names if aside}


def build_manager(options: FitOptions, policy: ArtifactPolicy, folder: FitFolder | None) -> Manager | None:
    retention = Retention(policy.keep_last_n)
    if policy.path is not None:
        epochs = options.last_epoch or options.max_steps or 0
        return CheckpointManager(TemplateLedger(policy.path, options.monitor, epochs), retention)
    return CheckpointManager(FolderLedger(folder), retention) if folder else None


def find_source(source: Any, manager: Manager | None, trainer: Any, *, required: bool) -> Checkpoint | None:
    """Return the checkpoint that `resume_from` names. Unless `required`, there may be no latest or best."""
    if callable(source):
        context = {"trainer": trainer, "model": trainer.model}
        source = bind_dict(source, tuple(context), "`resume_from`")(context)
    if source is None:
        return None
    if not (isinstance(source, str) and source in ("latest", "best")):
        return _open_named(source)
    if manager is None:
        raise InputError(f"`resume_from` is {source!r}, but where? Give `checkpoint_path` or `output_dir`.")
    found = manager.best() if source == "best" else manager.resume()
    if found is None and required:
        raise FileNotFoundError(
            f"`resume_from` is {source!r}, but there is no such checkpoint where this call saves. To start "
            f"afresh in that case, use `artifact_policy(resume={source!r})`."
        )
    return found


def _open_named(source: Any) -> Checkpoint:
    """Open a checkpoint, the latest one in a run's folder, or the one that a run bundle names."""
    if not isinstance(source, str | os.PathLike | Mapping):
        raise InputError(
            f"`resume_from` is {source!r}. Give a checkpoint, a run bundle, 'latest', 'best' or a function."
        )
    named = source if isinstance(source, Mapping) else as_user_path(Path(source))
    path, epoch = (named, None) if isinstance(named, Path) and not named.is_file() else checkpoint_of(named)
    restore_replaced_folder(path)
    if not (path / MANIFEST).exists():
        if latest := CheckpointManager(FolderLedger(FitFolder(path))).resume():
            return latest
        inside = sorted(file.parent for file in path.glob(f"[!.]*/{MANIFEST}"))
        hint = f" It holds {quoted(inside)}." if inside else ""
        raise FileNotFoundError(f"`resume_from`: there is no checkpoint at {path}.{hint}")
    found = Checkpoint(path)
    saved_epoch = entries_of(found)[-1]["epoch"]
    if epoch not in (None, saved_epoch):
        log.warning("The run bundle ends with epoch %s, but %s now holds epoch %d.", epoch, path, saved_epoch)
    return found


class FolderLedger(Ledger):
    """Checkpoints named `checkpoint-<step>`, in an `output_dir`."""

    def __init__(self, folder: FitFolder) -> None:
        super().__init__()
        self._folder = folder

    def path_of(self, entry: Mapping[str, Any]) -> Path:
        return self._folder.checkpoint_path(entry.get("step", 0))

    def scan(self) -> Iterator[Checkpoint]:
        for path in map(self._folder.checkpoint_path, self._folder.saved_steps()):
            try:
                yield Checkpoint(path)
            except DamagedCheckpoint:
                open_intact(path)  # It warns, and sets the checkpoint aside.


class TemplateLedger(Ledger):
    """Checkpoints that lie wherever a format string or a function puts them."""

    def __init__(self, template: Any, monitor_name: str | None, epochs: int) -> None:
        super().__init__()
        self._monitor_name, self._epochs = monitor_name, epochs
        self._is_function = callable(template)
        if self._is_function:
            self._render = bind_dict(template, _FIELDS, "`checkpoint_path`")
            return
        text = os.fspath(template)
        self._render = text.format_map
        try:
            for _, field, _, _ in string.Formatter().parse(text):
                if field is not None:
                    check_choice("field in `checkpoint_path`", field, _FIELDS)
            self._sample_path(0)
        except InputError:
            raise
        except (ValueError, KeyError, IndexError) as error:
            raise InputError(f"`checkpoint_path` is {text!r}, which cannot be filled in: {error}.") from None

    def check_first_save(self, epoch: int) -> None:
        if not self._is_function:  # A function is not asked early, since it may count its calls.
            check_replaceable(self._sample_path(epoch))

    def path_of(self, entry: Mapping[str, Any]) -> Path:
        path = self._render({key: entry[key] for key in _FIELDS})
        if not isinstance(path, str | os.PathLike) or path == "":
            raise InputError(f"`checkpoint_path` gave {path!r}. Return the path of a folder.")
        path = as_user_path(Path(path))
        return path.with_name(f"{path.name}-interrupted") if entry.get("aside") else path

    def scan(self) -> Iterator[Checkpoint]:
        """Yield the checkpoints that lie where the template would put them, given their own entries."""
        epochs = {0, 1, self._epochs // 2, max(0, self._epochs - 1)}
        samples = [self._sample_path(epoch).absolute() for epoch in sorted(epochs)]
        columns = zip(*(sample.parts for sample in samples), strict=False)
        pattern = [glob.escape(column[0]) if len(set(column)) == 1 else "*" for column in columns]
        root, folders = Path(samples[0].anchor), Path(*pattern[1:-1])
        for replaced in root.glob(str(replaced_path(folders / "*"))):
            restore_replaced_folder(replaced.with_name(replaced.name[1:].rpartition(".")[0]))
        found = False
        for manifest in root.glob(str(folders / "*" / MANIFEST)):
            with suppress(InputError, OSError):
                entry = entries_of(Checkpoint(manifest.parent))[-1]
                path = self.path_of(entry | {"monitor_name": self._monitor_name or entry["monitor_name"]})
                if path.resolve() == manifest.parent.resolve():
                    found = True
                    yield Checkpoint(path)
        if not found and (samples[0] / MANIFEST).exists():
            entries_of(Checkpoint(samples[0]))  # This raises what is wrong with it.

    def _sample_path(self, epoch: int) -> Path:
        """Return the path of an epoch with made-up values, which differ between epochs wherever they can."""
        name = self._monitor_name or ("val_loss" if epoch else "epoch_loss")
        values = (epoch, epoch + 1, epoch + 0.25, name, epoch + 0.25, not epoch)
        return self.path_of(dict(zip(_FIELDS, values, strict=True)))


def check_replaceable(path: Path) -> None:
    """Refuse a path at which a save would fail, or would replace anything but a checkpoint of `fit`."""
    restore_replaced_folder(path)
    nearest = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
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

"""The `output_dir` of a `Trainer`."""

import hashlib
from pathlib import Path

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.ledger import FIT
from unified_trainer.checkpoint.manifest import MANIFEST
from unified_trainer.checkpoint.run_folder import RunFolder, checkpoint_name
from unified_trainer.loggers.earlier import keep_logs_aside
from unified_trainer.loggers.files import METRICS, METRICS_CSV, read_rows
from unified_trainer.loggers.starts import STARTS
from unified_trainer.utils.errors import InputError


class TrainerFolder(RunFolder):
    """A user's own folder. A link, or a folder without a manifest, is never counted or touched."""

    def saved_steps(self) -> list[int]:
        paths = {step: self.checkpoint_path(step) for step in super().saved_steps()}
        return [step for step, path in paths.items() if (path / MANIFEST).exists() and not path.is_symlink()]

    def refuse_foreign_files(self) -> None:
        file = self.path / METRICS
        is_foreign = file.is_file() and file.stat().st_size and not (self.path / STARTS).exists()
        if is_foreign and "backend" not in next(read_rows(self.path), {}):
            raise InputError(f"`output_dir` holds {file}, which a run would replace. Choose another folder.")


class FitFolder(TrainerFolder):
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
        """Set aside what a run that starts from `source` would overwrite. Returns where checkpoints went."""
        steps = self.saved_steps()
        has_its_logs = source and not steps and source.trainer_state(FIT).get("log") == self.log_identity()
        if source and (has_its_logs or source.path.resolve().parent == self.path.resolve()):
            self.supersede_after(source.manifest.step)
            return {}
        names = [checkpoint_name(step) for step in steps]
        aside = keep_logs_aside(self.path, names)
        return {(self.path / name).resolve(): aside / name for name in names if aside}

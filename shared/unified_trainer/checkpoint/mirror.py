"""A copy of a run folder at an fsspec URL. A checkpoint's manifest goes last, and says that it is whole."""

import io
import logging
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.manifest import MANIFEST, DamagedCheckpoint, Manifest, read_manifest
from unified_trainer.checkpoint.retention import steps_to_remove
from unified_trainer.checkpoint.store import CONFIG, RunFolder, is_own_config, step_of
from unified_trainer.config.changes import check_resume
from unified_trainer.config.schema import RunConfig
from unified_trainer.disk import whole_file, whole_folder
from unified_trainer.errors import InputError, RunError, install_command
from unified_trainer.loggers.files import METRICS
from unified_trainer.loggers.starts import STARTS

log = logging.getLogger(__name__)

_DAMAGED = f"{MANIFEST}.damaged"


class Mirror:
    """For the process that owns the folder."""

    def __init__(self, config: RunConfig) -> None:
        self._config, self._url, self._folder = config, config.checkpoint.mirror, RunFolder(config.output_dir)
        try:
            import fsspec

            self._files, self._root = fsspec.url_to_fs(self._url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise InputError(
                f"`checkpoint.mirror` is {self._url}, which cannot be opened: {error}. Check it. For S3, run "
                f"{install_command('s3')}."
            ) from None
        if set(self._root) & set("*?["):
            raise InputError(
                f"`checkpoint.mirror` is {self._url}, but a store reads *, ? and [ as patterns, and might "
                "remove other files. Name a place without them."
            )
        if "file" in self._files.protocol and Path(self._root).resolve() == config.output_dir.resolve():
            raise InputError("`checkpoint.mirror` is `output_dir` itself. Name another place.")
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="mirror")

    def fetch(self) -> None:
        """Bring the folder up to the mirror's newest whole checkpoint, and the best that goes with it."""
        with self._reaching(
            InputError, "A run that cannot see its mirror might start afresh, so mend it first"
        ):
            there, damaged = self._manifests(), []
            own = next(filter(None, map(self._folder.whole, reversed(self._folder.saved_steps()))), None)
            if not there:
                self._refuse_foreign_files()
            for step in sorted(there, reverse=True):
                try:
                    manifest = self._checked(there[step], step)
                    if own:
                        self._check_same_run(own, manifest)
                    if own is None or own.manifest.step < step:
                        self._fetch_with(manifest, there)
                    break
                except DamagedCheckpoint as damage:
                    log.warning("%s in the mirror is damaged: %s.", _name(step), damage.reason)
                    damaged.append(step)
            if damaged and not self._folder.saved_steps():
                raise InputError(
                    f"{self._url} has no whole checkpoint left. Restore one, or name another mirror."
                )
            for step in damaged:  # So that it is sent again, and never counts as whole
                self._files.mv(self._path(step, MANIFEST), self._path(step, _DAMAGED))

    def newest_manifest(self) -> Manifest | None:
        """Return the newest manifest that can be read. Nothing is changed."""
        with self._reaching(
            InputError, "A run that cannot see its mirror might start afresh, so mend it first"
        ):
            for step in sorted(self._steps(), reverse=True):
                with suppress(FileNotFoundError, DamagedCheckpoint):
                    return _parsed(self._files.cat_file(self._path(step, MANIFEST)))
        return None

    def request(self) -> None:
        """After a save. A failure is tried again after the next."""
        self._thread.submit(self._try_sending)

    def finish(self) -> None:
        self._thread.submit(lambda: None).result()
        with self._reaching(
            RunError, "The run's folder has its checkpoints, and the same command sends them"
        ):
            self._send()

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _path(self, step: int, name: str = "") -> str:
        return f"{self._root}/{_name(step)}/{name}".rstrip("/")

    def _names(self) -> list[str]:
        with suppress(FileNotFoundError):
            return [path.rstrip("/").rpartition("/")[2] for path in self._files.ls(self._root, detail=False)]
        return []

    def _steps(self) -> list[int]:
        """Whole or not."""
        return [step for name in self._names() if (step := step_of(name)) is not None]

    def _refuse_foreign_files(self) -> None:
        """A run overwrites and removes files with these names, so they must be its own."""
        names = sorted(one for one in self._names() if one in (CONFIG, METRICS) or step_of(one) is not None)
        if names and not (CONFIG in names and is_own_config(self._files.cat_file(f"{self._root}/{CONFIG}"))):
            raise InputError(
                f"`checkpoint.mirror`: {self._url} holds {names[0]}, which no run of unified-trainer wrote, "
                "and a run would replace or remove it. Name another place."
            )

    def _manifests(self) -> dict[int, bytes]:
        found = {}
        for step in self._steps():
            with suppress(FileNotFoundError):
                found[step] = self._files.cat_file(self._path(step, MANIFEST))
        return found

    def _checked(self, content: bytes, step: int) -> Manifest:
        manifest = _parsed(content)
        if manifest.config is None or manifest.step != step:
            raise InputError(
                f"`checkpoint.mirror`: no config's run wrote {self._path(step)}. Name another place."
            )
        check_resume(manifest.config, self._config, where=f"The mirror {self._url}")
        return manifest

    def _check_same_run(self, own: Checkpoint, manifest: Manifest) -> None:
        """Or else one run's retention would remove the other's checkpoints."""
        check_resume(own.config, self._config)
        if own.manifest.data.sources["train"].identity != manifest.data.sources["train"].identity:
            raise InputError(
                f"The mirror {self._url} holds a run on other data than {self._folder.path}. Choose a new "
                "`checkpoint.mirror`, or a new `output_dir` to go on from it."
            )

    def _fetch_with(self, manifest: Manifest, there: dict[int, bytes]) -> None:
        """The newest checkpoint appears last, so that a fetch that was cut off is made again."""
        self._folder.write_config(self._config)
        for name in (METRICS, STARTS):
            with suppress(FileNotFoundError), whole_file(self._folder.path / name) as file:
                file.write_bytes(self._files.cat_file(f"{self._root}/{name}"))
        best = _best_step(manifest)
        if best in there and best != manifest.step and best not in self._folder.saved_steps():
            with suppress(DamagedCheckpoint):  # The run then reports that its best is lost.
                self._download(best, there[best])
        self._download(manifest.step, there[manifest.step])
        log.info("Fetched %s from %s.", _name(manifest.step), self._url)

    def _download(self, step: int, manifest: bytes) -> None:
        with whole_folder(self._folder.checkpoint_path(step)) as folder:
            (folder / MANIFEST).write_bytes(manifest)
            for name in read_manifest(folder).files:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileNotFoundError):
                    self._files.get_file(self._path(step, name), str(folder / name))
            Checkpoint(folder).verify()

    def _try_sending(self) -> None:
        try:
            with self._reaching(RunError, "It is tried again after the next save"):
                self._send()
        except RunError as error:
            log.warning("%s", error)

    def _send(self) -> None:
        """What fails holds up nothing else. The first failure is raised at the end."""
        there, steps = self._manifests(), self._most_needed_first()
        left_over = set(self._steps()) - there.keys() - set(steps)
        tasks = [partial(self._remove_left_over, step) for step in left_over]
        tasks += [partial(self._send_one, step, there) for step in steps]
        failures = []
        for task in (*tasks, partial(self._prune, there)):
            try:
                task()
            except Exception as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def _most_needed_first(self) -> list[int]:
        """The best goes before the newest, which names it."""
        steps, best = self._folder.saved_steps()[::-1], None
        with suppress(IndexError, DamagedCheckpoint):
            best = _best_step(read_manifest(self._folder.checkpoint_path(steps[0])))
        return sorted(steps, key=lambda step: step != best)

    def _remove_left_over(self, step: int) -> None:
        """Of an upload or a removal that was cut off. A damaged checkpoint stays."""
        if not self._files.exists(self._path(step, _DAMAGED)):
            with suppress(FileNotFoundError):
                self._files.rm(self._path(step), recursive=True)

    def _send_one(self, step: int, there: dict[int, bytes]) -> None:
        folder = self._folder.checkpoint_path(step)
        with ExitStack() as stack, suppress(FileNotFoundError, DamagedCheckpoint):  # It has been pruned.
            if (content := (folder / MANIFEST).read_bytes()) != there.get(step):
                # An open file outlives its pruning.
                names = read_manifest(folder).files
                opened = {name: stack.enter_context((folder / name).open("rb")) for name in names}
                self._upload(step, content, opened, replaces=there.pop(step, None) is not None)
                there[step] = content

    def _prune(self, there: dict[int, bytes]) -> None:
        """By the mirror's own newest checkpoint, since a newer one may not have arrived."""
        limit, keep_every = self._config.checkpoint.save_total_limit, self._config.checkpoint.keep_every
        if not (limit and there):
            return
        best = _best_step(_parsed(there[max(there)]))
        for step in steps_to_remove(there, best=best, limit=limit, keep_every=keep_every):
            self._files.rm_file(self._path(step, MANIFEST))
            self._files.rm(self._path(step), recursive=True)

    def _upload(self, step: int, manifest: bytes, files: Mapping[str, IO[bytes]], *, replaces: bool) -> None:
        try:
            if replaces:
                self._files.rm_file(self._path(step, MANIFEST))
            starts = [STARTS] if (self._folder.path / STARTS).exists() else []
            for name in (CONFIG, METRICS, *starts):  # The config marks the place as a run's.
                with (self._folder.path / name).open("rb") as record:
                    self._write_whole(self._root, name, record)
            for name, file in files.items():
                self._write(self._path(step, name), file)
            self._write_whole(self._path(step), MANIFEST, io.BytesIO(manifest))
        except FileNotFoundError as error:  # Not the pruning that the caller expects
            raise OSError(f"{error} was not found") from error

    def _write_whole(self, folder: str, name: str, source: IO[bytes]) -> None:
        self._write(scratch := f"{folder}/.{name}.partial", source)
        self._files.mv(scratch, f"{folder}/{name}")

    def _write(self, path: str, source: IO[bytes]) -> None:
        self._files.makedirs(path.rpartition("/")[0], exist_ok=True)
        with self._files.open(path, "wb") as target:
            shutil.copyfileobj(source, target, 1 << 22)

    @contextmanager
    def _reaching(self, kind: type[Exception], outlook: str) -> Iterator[None]:
        try:
            yield
        except (InputError, RunError):
            raise
        except Exception as error:  # Each store's client has kinds of its own.
            raise kind(f"`checkpoint.mirror`: {self._url} has failed ({error}). {outlook}.") from error


def _name(step: int) -> str:
    return RunFolder(Path()).checkpoint_path(step).name


def _parsed(manifest: bytes) -> Manifest:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, MANIFEST).write_bytes(manifest)
        return read_manifest(Path(scratch))


def _best_step(manifest: Manifest) -> int | None:
    return manifest.loop.best.step if manifest.loop.best else None

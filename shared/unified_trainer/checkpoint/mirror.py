"""A copy of a run folder at an fsspec URL. A checkpoint's manifest goes last, and marks it as complete."""

import logging
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from unified_trainer.checkpoint.file_tasks import FileTask, run_divided
from unified_trainer.checkpoint.manifest import (
    MANIFEST,
    DamagedCheckpoint,
    FileRecord,
    Manifest,
    parse_manifest,
)
from unified_trainer.checkpoint.mirror_owner import MARKER, Marker, check_is_a_copy, check_is_a_mirror
from unified_trainer.checkpoint.remote import RemoteFolder
from unified_trainer.checkpoint.retention import Retention
from unified_trainer.checkpoint.run_folder import LOCK, PIN, checkpoint_name, step_of
from unified_trainer.checkpoint.shared_folder import SharedRunFolder
from unified_trainer.config.changes import check_resume
from unified_trainer.config.schema import RunConfig
from unified_trainer.config.stored import CONFIG
from unified_trainer.distributed.peers import RankLost
from unified_trainer.loggers.earlier import free_earlier_name, keep_logs_aside
from unified_trainer.loggers.files import METRICS, SAMPLES
from unified_trainer.loggers.starts import STARTS
from unified_trainer.utils.errors import InputError, RunError
from unified_trainer.utils.files import atomic_file, atomic_folder

log = logging.getLogger(__name__)

_DAMAGED = f"{MANIFEST}.damaged"
_PENDING = f"{MANIFEST}.pending"
"""The manifest during an upload or a removal. If that is cut off, it says which files are ours."""
_MUST_BE_READ = "A run that cannot see its mirror might start afresh, so mend it first"


class Mirror:
    """Fetches from the mirror and sends to it, in the process that owns the run folder, with its peers.

    It lists the mirror at the start and then keeps track, so that the cost of a save stays level.
    `check_fetchable` gets the newest manifest and the mirror's name if the run would go on from there.
    """

    def __init__(
        self,
        config: RunConfig,
        check_fetchable: Callable[[Manifest, str], None] = lambda *_: None,
        folder: SharedRunFolder | None = None,
    ) -> None:
        assert config.checkpoint.mirror is not None
        self._config, self._check_fetchable = config, check_fetchable
        self._folder = folder or SharedRunFolder(config.output_dir)
        self._remote = RemoteFolder(config.checkpoint.mirror)
        path = self._remote.local_path
        if path and path.resolve() == config.output_dir.resolve():
            raise InputError("`checkpoint.mirror` is `output_dir` itself. Name another place.")
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="mirror")
        self._request: Future[None] | None = None
        self._writer_id = uuid.uuid4().hex
        self._marker = b""
        """The marker as this process found it."""
        self._claim_text = ""
        """The marker as this process last wrote it, if it has."""
        self._names: set[str] = set()
        self._complete: set[int] = set()
        self._pending: set[int] = set()
        self._spared: set[int] = set()
        """Steps that are neither sent nor pruned: another run's, a copy's finished model, or pinned there."""
        self._pinned: set[int] = set()

    def newest_manifest(self) -> Manifest | None:
        """Return the newest manifest that can be read. Nothing is changed."""
        with self._reporting(InputError, _MUST_BE_READ):
            self._list_remote()
            return self._newest()

    def check(self) -> Manifest | None:
        """Refuse a mirror that is not this run's, and return its newest manifest. Nothing is changed."""
        with self._reporting(InputError, _MUST_BE_READ):
            self._list_remote()
            self._marker = self._remote.read(MARKER) if MARKER in self._names else b""
            newest, local = self._newest(), self._folder.newest_manifest()
            check_is_a_mirror(self._remote, self._names, newest)
            if newest and newest.config:
                if local:
                    check_is_a_copy(self._remote, newest, local, self._config)
                check_resume(newest.config, self._config, where=f"The mirror {self._remote.url}")
                if local is None or local.step < newest.step:
                    self._check_fetchable(newest, f"the mirror {self._remote.url}")
            elif self._complete and local and not Marker.may_belong_to(self._marker, local):
                raise InputError(f"The mirror {self._remote.url} holds another run. Name another place.")
            return newest

    def fetch(self) -> None:
        """Check the mirror, then bring the folder up to its newest intact checkpoint and that one's best."""
        newest = self.check()
        damaged = []
        with self._reporting(InputError, _MUST_BE_READ):
            local = self._folder.first_intact()
            for step in sorted(self._complete, reverse=True):
                try:
                    manifest = self._manifest(step)
                    if local and local.manifest.step >= step:
                        break
                    if newest and manifest.may_be_same_run(newest):
                        self._fetch_with_its_best(manifest)
                        break
                except DamagedCheckpoint as damage:
                    log.warning("%s in the mirror is damaged: %s.", checkpoint_name(step), damage.reason)
                    damaged.append(step)
            if damaged and not self._folder.saved_steps():
                raise InputError(
                    f"{self._remote.url} has no whole checkpoint left. Restore one, or name another mirror."
                )
            for step in damaged:
                self._mark_damaged(step)

    def request(self, steps: list[int], sound_step: int) -> None:
        """Send these steps and prune, in the background. A failure is tried again after the next save."""
        if self._request:
            self._request.cancel()  # If it has not begun, this one does its work, the newest first.
        self._request = self._thread.submit(self._try_sending, steps, sound_step)

    def finish(self, sound_step: int) -> None:
        """Send all that is missing, and prune up to this step."""
        self._thread.submit(lambda: None).result()
        outlook = "The run's folder has its checkpoints, and the same command sends them"
        with self._reporting(RunError, outlook):
            self._send(self._folder.saved_steps(), sound_step)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _list_remote(self) -> None:
        self._names = self._remote.names()
        if not self._names:
            self._remote.check_bucket_exists()
        holding = defaultdict(set)
        has_checkpoints = any(step_of(name) is not None for name in self._names)
        paths = self._remote.all_files() if has_checkpoints else []
        for path in paths:
            folder, _, name = path.partition("/")
            if name in (MANIFEST, _PENDING, PIN) and (step := step_of(folder)) is not None:
                holding[name].add(step)
        self._complete, self._pending, self._pinned = holding[MANIFEST], holding[_PENDING], holding[PIN]

    def _manifest(self, step: int, name: str = MANIFEST) -> Manifest:
        url = f"{self._remote.url}/{checkpoint_name(step)}"
        manifest = parse_manifest(self._remote.read(_file(step, name)), url)
        if manifest.config is None or manifest.step != step:
            raise InputError(f"`checkpoint.mirror`: no config's run wrote {url}. Name another place.")
        return manifest

    def _newest(self) -> Manifest | None:
        for step in sorted(self._complete, reverse=True):
            with suppress(DamagedCheckpoint):
                return self._manifest(step)
        return None

    def _mark_damaged(self, step: int) -> None:
        """Make a checkpoint no longer count as complete, so that it is sent again and never pruned."""
        self._complete.discard(step)
        with suppress(FileNotFoundError):
            self._remote.rename(_file(step, MANIFEST), _file(step, _DAMAGED))

    def _fetch_with_its_best(self, manifest: Manifest) -> None:
        """Download the logs, the best and pinned checkpoints, and last this one, which ends the fetch."""
        if not self._folder.saved_steps():
            keep_logs_aside(self._folder.path)
        self._folder.write_config(self._config)
        for name in self._names & {METRICS, SAMPLES, STARTS}:
            with atomic_file(self._folder.path / name) as file:
                self._remote.download(name, file)
        needed = self._complete & {manifest.best_step, *self._pinned}
        for step in needed - {manifest.step, *self._folder.saved_steps()}:
            with suppress(DamagedCheckpoint):  # The run or the adapter then reports that it is lost.
                self._download(step)
        self._download(manifest.step)
        log.info("Fetched %s from %s.", checkpoint_name(manifest.step), self._remote.url)

    def _download(self, step: int) -> None:
        with atomic_folder(self._folder.free_path(step)) as folder:
            (folder / MANIFEST).write_bytes(content := self._remote.read(_file(step, MANIFEST)))
            files = parse_manifest(content, folder).files
            for name in files:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
            task = FileTask(
                action="fetch", folder=folder.name, remote_folder=checkpoint_name(step), files=files
            )
            run_divided(task, self._folder.path, self._folder.peers, self._remote)
            if step in self._pinned:
                self._remote.download(_file(step, PIN), folder / PIN)

    def _try_sending(self, steps: list[int], sound_step: int) -> None:
        try:
            with self._reporting(RunError, "It is tried again after the next save"):
                self._send(steps, sound_step)
        except RankLost:
            pass  # The run is ending, and says why.
        except RunError as error:
            log.warning("%s", error)

    def _send(self, steps: list[int], sound_step: int) -> None:
        """Upload the missing steps and prune. A failure holds up nothing else, and is raised at the end."""
        if (local := self._folder.newest_manifest(steps)) is None:
            return
        missing = set(steps) - self._complete - self._spared
        if not (missing or (self._claim_text and self._pending) or self._beyond_the_limit(sound_step)):
            return  # A process that has only fetched does not take the mirror from a run that is going.
        self._claim(local)
        missing = set(steps) - self._complete - self._spared
        best_then_newest = sorted(missing, key=lambda step: (step != local.best_step, -step))
        tasks = [partial(self._remove_left_over, step) for step in self._pending - missing]
        tasks += [partial(self._send_checkpoint, step, local) for step in best_then_newest]
        failures = []
        for task in (*tasks, partial(self._prune, sound_step, local)):
            try:
                task()
            except Exception as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def _claim(self, local: Manifest) -> None:
        """Write the marker, unless another process has begun to use the mirror since this one checked it."""
        known = set(self._complete)
        found = self._remote.read(MARKER) if self._claim_text else b""
        if not found:  # At the first upload, or after someone has emptied the mirror
            if self._claim_text or self._remote.names() != self._names:  # A full listing is slow.
                self._list_remote()
            found = self._remote.read(MARKER) if MARKER in self._names else b""
        marker = Marker.parse(found)
        is_taken = found not in (b"", self._marker) and not (marker and marker.writer_id == self._writer_id)
        if is_taken or self._complete - known or (not self._remote.in_bucket and self._remote.exists(LOCK)):
            self._complete = known
            raise RunError(
                f"Another process has begun to write to the mirror {self._remote.url}, so this run leaves it "
                f"alone. Its checkpoints are in {self._folder.path}. Give it a new `checkpoint.mirror`."
            )
        is_ours = self._claim_text or self._complete or Marker.may_belong_to(found, local)
        if METRICS in self._names and not is_ours:
            earlier = free_earlier_name(self._names)
            for name in self._names & {METRICS, SAMPLES}:
                self._remote.write_atomically(f"{earlier}/{name}", self._remote.read(name))
            if SAMPLES in self._names:  # This run may have none to replace them with.
                self._remote.remove([SAMPLES])
        run_id = local.identity.id if local.identity else None
        text = Marker(run_id=run_id, writer_id=self._writer_id, step=local.step).model_dump_json()
        self._remote.write_atomically(MARKER, text.encode())
        self._claim_text = text

    def _send_checkpoint(self, step: int, local: Manifest) -> None:
        with self._folder.using(step) as folder:
            try:
                content = (folder / MANIFEST).read_bytes()
                manifest = parse_manifest(content, folder)
            except (FileNotFoundError, DamagedCheckpoint):  # It has been pruned.
                return
            if not manifest.may_be_same_run(local):
                self._spared.add(step)
            elif all((folder / name).exists() for name in manifest.files):
                self._upload(step, content, manifest.files)

    def _upload(self, step: int, manifest: bytes, files: dict[str, FileRecord]) -> None:
        for name in (CONFIG, METRICS, SAMPLES, STARTS):
            if (path := self._folder.path / name).exists():
                with path.open("rb") as record:
                    self._remote.write_atomically(name, record)
        self._pending.add(step)
        self._remote.write_atomically(_file(step, _PENDING), manifest)
        name, proof = checkpoint_name(step), {MARKER: self._claim_text}
        task = FileTask(action="upload", folder=name, remote_folder=name, files=files, remote_files=proof)
        run_divided(task, self._folder.path, self._folder.peers, self._remote)
        self._remote.write_atomically(_file(step, MANIFEST), manifest)
        self._complete.add(step)
        self._remote.remove([_file(step, _DAMAGED), _file(step, _PENDING)])
        self._pending.remove(step)

    def _beyond_the_limit(self, sound_step: int) -> list[int]:
        """Return the steps to prune, by the mirror's own newest checkpoint: a newer may not have arrived."""
        retention = Retention(self._config.checkpoint.save_total_limit, self._config.checkpoint.keep_every)
        steps = [step for step in self._complete if step <= sound_step]
        if not (retention.limit and steps):
            return []
        beyond = retention.steps_to_remove(steps, self._manifest(max(steps)).best_step)
        return [step for step in beyond if step not in self._spared]

    def _prune(self, sound_step: int, local: Manifest) -> None:
        run_path = self._folder.path
        for step in self._beyond_the_limit(sound_step):
            try:
                manifest = self._manifest(step)
            except DamagedCheckpoint:
                self._mark_damaged(step)
                continue
            pin = self._folder.checkpoint_path(step) / PIN
            if pin.exists():
                self._remote.write_atomically(_file(step, PIN), pin.read_bytes())
            is_foreign = not manifest.may_be_same_run(local) or _is_finished_elsewhere(manifest, run_path)
            if is_foreign or PIN in self._remote.names(checkpoint_name(step)):
                self._spared.add(step)
                continue
            self._remote.rename(_file(step, MANIFEST), _file(step, _PENDING))
            self._complete.remove(step)
            self._pending.add(step)
            self._remove_left_over(step)

    def _remove_left_over(self, step: int) -> None:
        """Remove the files that a pending manifest lists, and no others."""
        names: list[str] = []
        if not self._remote.exists(_file(step, MANIFEST)):
            with suppress(DamagedCheckpoint):
                names = list(self._manifest(step, _PENDING).files)
        self._remote.remove(_file(step, name) for name in (*names, _PENDING))
        self._pending.remove(step)

    @contextmanager
    def _reporting(self, error_type: type[Exception], outlook: str) -> Iterator[None]:
        """Raise any failure of the remote store as this type of error, with a sentence on what follows."""
        try:
            yield
        except (error_type, RankLost):
            raise
        except Exception as error:  # Each store's client has kinds of its own.
            url = self._remote.url
            raise error_type(f"`checkpoint.mirror`: {url} has failed ({error}). {outlook}.") from error


def _is_finished_elsewhere(manifest: Manifest, folder: Path) -> bool:
    """Return whether a checkpoint is the finished model of a run in another folder, as a copy's original."""
    if (config := manifest.config) is None or config.output_dir == folder:
        return False
    if manifest.plan:
        return manifest.step >= manifest.plan.last_step
    if config.training.max_steps:
        return manifest.step >= config.training.max_steps
    return manifest.data.position.epoch >= (config.training.epochs or 1)


def _file(step: int, name: str) -> str:
    return f"{checkpoint_name(step)}/{name}"

"""Divides the checking, uploading and fetching of a checkpoint's files among the processes of a run."""

import heapq
import logging
from collections.abc import Mapping
from concurrent.futures import wait
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from unified_trainer.checkpoint.folder import Checkpoint, verify_file
from unified_trainer.checkpoint.manifest import MANIFEST, DamagedCheckpoint, FileName, FileRecord
from unified_trainer.checkpoint.remote import RemoteFolder
from unified_trainer.distributed.peers import Peers
from unified_trainer.distributed.world import World
from unified_trainer.utils.errors import InputError, first_line
from unified_trainer.utils.files import sha256_of, sync

log = logging.getLogger(__name__)


def divide(files: Mapping[str, FileRecord], count: int) -> list[dict[str, FileRecord]]:
    """Divide files into parts of about the same size. Each stays whole, since it has one checksum."""
    parts: list[list[str]] = [[] for _ in range(count)]
    sizes = [(0, index) for index in range(count)]
    for name in sorted(files, key=lambda name: (-files[name].size, name)):
        size, smallest = sizes[0]
        parts[smallest].append(name)
        heapq.heapreplace(sizes, (size + files[name].size, smallest))
    return [{name: files[name] for name in sorted(part)} for part in parts]


class FileTask(BaseModel):
    """The same work on each of some files of a checkpoint."""

    action: Literal["check", "upload", "fetch"]
    folder: str
    """The checkpoint's name in the run's folder, which each machine may have at another path."""
    files: dict[FileName, FileRecord]
    remote_folder: str = ""
    manifest_sha256: str = ""
    """The hash by which a rank knows that it sees the same checkpoint as rank 0."""
    remote_files: dict[str, str] = {}
    """The texts by which a rank knows that it sees the same mirror, and not a folder on a disk of its own."""

    def run_on(self, name: str, run_folder: Path, remote: RemoteFolder | None) -> None:
        folder, remote_name = run_folder / self.folder, f"{self.remote_folder}/{name}"
        if self.action == "upload":
            assert remote is not None
            with (folder / name).open("rb") as file:
                remote.write(remote_name, file)
            return
        if self.action == "fetch":
            assert remote is not None
            try:
                remote.download(remote_name, folder / name)
            except FileNotFoundError:
                raise DamagedCheckpoint(folder, f"{name} is missing") from None
            sync(folder / name)
        verify_file(folder, name, self.files[name])


def run_divided(task: FileTask, run_folder: Path, peers: Peers, remote: RemoteFolder | None = None) -> None:
    """Run a task from rank 0, on any thread, and return once no rank works on it.

    Rank 0 does again what another rank could not do. So it alone decides what is damaged or has failed, and
    a machine that lacks the disk or the mirror's keys does no harm.
    """
    own, *others = divide(task.files, 1 + len(peers.helpers))
    if others:
        task = task.model_copy(update={"manifest_sha256": sha256_of(run_folder / task.folder / MANIFEST)})
    asked = {
        rank: peers.ask(rank, task.model_copy(update={"files": part}).model_dump())
        for rank, part in zip(peers.helpers, others, strict=True)
        if part
    }
    try:
        for name in own:
            task.run_on(name, run_folder, remote)
    except Exception:
        wait(asked.values())
        raise
    failures = {rank: failure for rank, answer in asked.items() if (failure := answer.result())}
    for failure in failures.values():
        for name in failure["left"]:
            task.run_on(name, run_folder, remote)
    if failures:
        ranks, reason = ", ".join(map(str, failures)), failures[min(failures)]["reason"]
        what = f"{task.action} its part of {task.remote_folder or task.folder}"
        log.warning("Rank %s could not %s (%s), so rank 0 did.", ranks, what, reason)


def run_part(run_folder: Path, mirror: str | None, message: Any) -> dict[str, Any] | None:
    """Run this rank's part of a task. After a failure, return its `reason` and the files that are `left`."""
    left = list(message["files"])
    try:
        task = FileTask.model_validate(message)
        manifest = run_folder / task.folder / MANIFEST
        if not manifest.is_file() or sha256_of(manifest) != task.manifest_sha256:
            raise InputError(f"it does not see the same {manifest.parent}")
        remote = RemoteFolder(mirror) if mirror and task.action != "check" else None
        if remote and any(remote.read(name) != text.encode() for name, text in task.remote_files.items()):
            raise InputError(f"it does not see the same {mirror}")
        while left:
            task.run_on(left[0], run_folder, remote)
            del left[0]
    except Exception as error:  # Each store's client has kinds of its own.
        reason = error.reason if isinstance(error, DamagedCheckpoint) else first_line(error)
        return {"reason": reason or type(error).__name__, "left": left}
    return None


def verify_together(checkpoint: Checkpoint, world: World) -> None:
    """Verify a checkpoint that every rank has opened, each its part. All call it, and all raise alike."""
    files, rank_info = checkpoint.manifest.files, world.rank_info
    if len(set(world.gather(int(sha256_of(checkpoint.path / MANIFEST)[:7], 16)))) > 1:
        raise InputError(
            f"{checkpoint.path} is not what all ranks see. Name one checkpoint on a shared disk."
        )
    names, damaged = sorted(files), -1
    for name in divide(files, rank_info.processes)[rank_info.rank]:
        try:
            checkpoint.verify([name])
        except DamagedCheckpoint:
            if rank_info.processes == 1:
                raise
            damaged = names.index(name)
            break
    if (damaged := max(world.gather(damaged))) >= 0:
        checkpoint.verify([names[damaged]])  # This gives the reason.
        raise DamagedCheckpoint(checkpoint.path, f"{names[damaged]} is not whole as another rank sees it")
    checkpoint.mark_verified()

"""Kills runs at random moments, and checks that each ends bit-identical to an unbroken one. For Linux.

    python benchmarks/fault_drill.py --kills 100

The kills are shared among the backends: on one device, on two, and sharded. A tiny model saves and prunes
after every second step, so that many land there. Some are followed by a cut file, a flipped byte, a start
on a disk that takes no checkpoint, or the loss of the whole folder, after which the run goes on from its
mirror. That is an S3 server, which goes away once for each backend. It needs the s3 extra, and `weed`.
"""

import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import fsspec

from object_store import BUCKET, ObjectStore
from report import HERE, parser_for, print_heading, print_row, print_table, read_metrics

DEADLINE = 120
TINY = (
    *("model={layers: 1, width: 16, heads: 2, dropout: 0.1}", "data.seq_len=16", "training.batch_size=4"),
    *("data.validation_fraction=0.001", "training.max_steps=1000000", "training.log_interval=1"),
    *("evaluation.eval_steps=5", "checkpoint.save_steps=2", "checkpoint.save_total_limit=3"),
)
WAYS = {
    "1": (),
    "2": ("parallel.devices=2",),
    "2, sharded": ("parallel.devices=2", "parallel.strategy=fsdp", "checkpoint.save_async=true"),
}
MISHAPS = ("a cut file", "a flipped byte", "a full disk", "a lost folder")


@dataclass
class Run:
    folder: Path
    settings: list[str]

    @contextmanager
    def started(self, *more: str, **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
        command = [sys.executable, "-m", "unified_trainer", "train", HERE.parent / "examples" / "llama.yaml"]
        command += [*TINY, *self.settings, f"output_dir={self.folder}", *more]
        with self.folder.with_suffix(".log").open("w") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, **options)
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def check(self, holds: bool, problem: str) -> None:
        if not holds:
            sys.exit(
                f"{' '.join(self.settings)}: {problem}\n{self.folder.with_suffix('.log').read_text()[-3000:]}"
            )

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + DEADLINE
        while not condition():
            self.check(time.monotonic() < deadline, f"it hangs before {what}")
            time.sleep(0.01)

    def end_of(self, process: "subprocess.Popen[bytes]") -> int:
        self.wait_until(lambda: process.poll() is not None and not session_of(process), "all have ended")
        return process.wait()

    def saved(self) -> list[int]:
        names = (path.parent.name[11:] for path in self.folder.glob("checkpoint-*/manifest.json"))
        return sorted(int(name) for name in names if name.isdigit())

    def wait_for_saves(self, process: "subprocess.Popen[bytes]", after: int) -> None:
        self.wait_until(lambda: max([0, *self.saved()]) > after + 4 or process.poll() is not None, "a save")
        self.check(process.poll() is None, "it has ended by itself")

    def content(self, step: int) -> Any:
        rows = read_metrics(self.folder)
        files = sorted((self.folder / f"checkpoint-{step}").glob("*.safetensors"))
        return [row | {"tokens_per_second": 0, "data_wait": 0} for row in rows], [
            file.read_bytes() for file in files
        ]


def session_of(process: "subprocess.Popen[bytes]") -> list[int]:
    """The Python processes that the command consists of."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            name, _, rest = path.read_text().rpartition(") ")
            if rest.split()[0] != "Z" and int(rest.split()[3]) == process.pid and "python" in name:
                found.append(int(path.parent.name))
    return sorted(found)


def kill_once(run: Run, chance: random.Random, before: int) -> tuple[str, float]:
    """Returns the signal, and the seconds until no process was left."""
    with run.started() as process:
        run.wait_for_saves(process, before)
        time.sleep(chance.uniform(0, 0.1))
        number, newest = chance.choice([signal.SIGKILL, signal.SIGTERM]), max([0, *run.saved()])
        victims, start = session_of(process), time.monotonic()
        for victim in victims if chance.random() < 0.3 else [chance.choice(victims)]:
            with suppress(ProcessLookupError):
                os.kill(victim, number)
        code = run.end_of(process)
    run.check(code == 143 if number == signal.SIGTERM else code != 0, f"{number.name} gave the code {code}")
    run.check(max(run.saved()) >= newest, "a finished checkpoint is lost")
    return number.name, time.monotonic() - start


def suffer(run: Run, mishap: str, mirror: str, store: ObjectStore) -> bool:
    """Whether it has happened."""
    weights = min((run.folder / f"checkpoint-{run.saved()[-1]}").glob("*.safetensors"))
    content = bytearray(weights.read_bytes())
    if mishap == "a cut file":
        weights.write_bytes(content[:100])
    elif mishap == "a flipped byte":
        content[-1] ^= 1
        weights.write_bytes(content)
    elif mishap == "a full disk":
        before, limit = run.saved(), (len(content) // 2,) * 2
        with run.started(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)) as process:
            code = run.end_of(process)
        run.check(
            code != 0 and run.saved()[-1] >= before[-1], "a full disk has passed unnoticed, or done harm"
        )
    elif fsspec.filesystem("s3", use_listings_cache=False, **store.options).glob(f"{mirror}/*/manifest.json"):
        shutil.rmtree(run.folder)
    else:
        return False
    return True


def lose_the_store(run: Run, store: ObjectStore) -> None:
    """The run must go on saving, and say at its end that the mirror is behind."""
    with run.started() as process:
        run.wait_for_saves(process, max([0, *run.saved()]))
        store.kill()
        run.wait_for_saves(process, run.saved()[-1])
        process.send_signal(signal.SIGTERM)
        run.check(run.end_of(process) == 1, "the lost store has passed unnoticed")
    store.start()


def drill(
    settings: list[str], kills: int, chance: random.Random, store: ObjectStore, *, loses_store: bool
) -> tuple[Counter[str], float, int]:
    with tempfile.TemporaryDirectory() as scratch:
        (text := Path(scratch, "text.txt")).write_text("\n".join(topics.values()), encoding="utf-8")
        settings, mirror = [*settings, f"data.train={text}"], f"s3://{BUCKET}/{Path(scratch).name}"
        run = Run(Path(scratch, "run"), [*settings, f"checkpoint.mirror={mirror}"])
        whole = Run(Path(scratch, "whole"), [*settings, "checkpoint.save_steps=1000000"])
        faults, last, longest = Counter[str](), 0, 0.0
        if loses_store:
            lose_the_store(run, store)
            faults["a lost store"], last = 1, run.saved()[-1]
        for _ in range(kills):
            name, seconds = kill_once(run, chance, last)
            faults[name] += 1
            last, longest = run.saved()[-1], max(longest, seconds)
            if chance.random() < 0.3 and suffer(run, mishap := chance.choice(MISHAPS), mirror, store):
                faults[mishap] += 1
        for one in (run, whole):
            with one.started(f"--stop-at={last + 3}") as process:
                one.check(one.end_of(process) == 0, "the last leg has failed")
        run.check(run.content(last + 3) == whole.content(last + 3), "it differs from the unbroken run")
        return faults, longest, last + 3


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backends", nargs="+", default=["torch", "jax", "mlx", "lightning"])
    options = parser.parse_args()
    cases = [(name, way) for name in options.backends for way in WAYS if (name, way) != ("mlx", "2, sharded")]
    print_heading(*options.backends)
    print_table("Backend", "Devices", "Faults", "Longest end, s", "Steps, all bit-identical")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= (store := ObjectStore(Path(scratch))).environment
        try:
            store.start()
            for at, (backend, way) in enumerate(cases):
                settings, kills = (
                    [f"backend={backend}", *WAYS[way]],
                    len(range(at, options.kills, len(cases))),
                )
                chance = random.Random(f"{options.seed} {backend} {way}")
                faults, longest, steps = drill(settings, kills, chance, store, loses_store=way == "2")
                counts = ", ".join(f"{name}: {count}" for name, count in sorted(faults.items()))
                print_row(backend, way, counts, f"{longest:.1f}", steps)
        finally:
            store.kill()


if __name__ == "__main__":
    main()

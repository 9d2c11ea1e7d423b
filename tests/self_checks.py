"""Runs `doctor --check` from a source tree, or with a fault in the processes that try its cases."""

import os
import re
import subprocess
import sysconfig
import venv
from pathlib import Path

from support import DEADLINE, ROOT, cli

WIDER_WINDOW = """
from dataclasses import replace
from unified_trainer.models.families import SmolLM3Config
right = SmolLM3Config.attention
SmolLM3Config.attention = lambda *given: replace(one := right(*given), window=one.window and one.window + 1)
"""
JOINED_DOCUMENTS = """
from unified_trainer.data.feed import ShuffledFeed
right = ShuffledFeed.step_batches
def joined(*given):
    for step in right(*given):
        for batch in step.micro_batches:
            batch["segment_ids"][batch["segment_ids"] == 2] = 1
        yield step
ShuffledFeed.step_batches = joined
"""
LOST_MOMENTS = """
from unified_trainer.jobs.train import start
right = start.restore_state
start.restore_state = lambda engine, source, groups, load: right(engine, source, [], load)
"""
WRONG_CHUNKS = """
from unified_trainer.models import wkv7
wkv7.invert = lambda lower, steps: (steps[:, None] == steps) + lower
"""
UNSEEN_PROMPT = """
from unified_trainer.engine.targets import SHARED
from unified_trainer.objectives import replies
right = replies.share_prefixes
def as_first_reply(batch, shortest):
    batch = right(batch, shortest)
    batch["segment_ids"][batch["segment_ids"] == SHARED] = 1
    return batch
replies.share_prefixes = as_first_reply
"""
SWAPPED_SCORES = """
from unified_trainer.objectives import pairs
right = pairs.Pairs.score
def swapped(self, *given):
    right(self, *given)
    self.scores[:] = self.scores[::-1].copy()
pairs.Pairs.score = swapped
"""
WRONG_TEACHER = """
from unified_trainer.objectives.distill import Distillation
right = Distillation.per_token
def sharper(self, xp, chunk):
    return right(self, xp, chunk._replace(teacher_logits=1.2 * chunk.teacher_logits))
Distillation.per_token = sharper
"""
MOVING_REFERENCE = """
from unified_trainer.jobs.train import objective as run_objective
right = run_objective._Sampling.connect
def connect(self, engine):
    right(self, engine)
    own = run_objective.partial(run_objective.nullcontext, (engine, self._feed.batcher))
    self._feed.scorers[run_objective.REFERENCE] = own
run_objective._Sampling.connect = connect
"""


def rows_of(output):
    """Return the name and the result of each line of the tables."""
    return re.findall(r"^  (\S.*?)  .*  ((?:ok|skipped|DIFFERENT|FAILED).*)$", output, re.MULTILINE)


def check_with_fault(fault, folder, *arguments):
    """The references stay right, as if the fault were a device's."""
    guarded = f"import sys\nif '\"is_reference\":false' in sys.orig_argv[-1]:\n    exec({fault!r}, {{}})\n"
    (folder / "sitecustomize.py").write_text(guarded)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return cli("doctor", "--check", *arguments, env=os.environ | {"PYTHONPATH": path})


def check_from_source(folder, *arguments, without=(), deadline=DEADLINE):
    """Run in an environment with this one's packages, but nothing of ours, and none named in `without`."""
    venv.create(environment := folder / "environment", symlinks=True)
    [packages] = environment.glob("lib/python*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "unified_trainer" not in path.name and not path.name.startswith(without):
            (packages / path.name).symlink_to(path)
    for name in ("work", "temporary"):
        (folder / name).mkdir()
    python = environment / "bin" / "python"
    tree = [os.path.relpath(ROOT / name, folder / "work") for name in ("shared", "packages")]
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    path = os.pathsep.join([*tree, *(entry for entry in given if not Path(entry).is_relative_to(ROOT))])
    options = {"cwd": folder / "work", "capture_output": True, "text": True, "timeout": deadline}
    options["env"] = os.environ | {"PYTHONPATH": path, "TMPDIR": str(folder / "temporary")}
    lookup = "import importlib.metadata as metadata; metadata.version('unified-trainer')"
    assert "PackageNotFoundError" in subprocess.run([python, "-c", lookup], **options).stderr
    done = subprocess.run([python, "-m", "unified_trainer", "doctor", "--check", *arguments], **options)
    assert not [*(folder / "work").iterdir(), *(folder / "temporary").glob("unified-trainer*")]
    return done

"""`export --verify` for `--format rwkv`: runs an export in the `rwkv` package."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from unified_trainer.model_io.consumer import Answers, Consumer, Questions, Written
from unified_trainer.model_io.export import Export
from unified_trainer.model_io.rwkv_file import RWKVFile, rwkv_exporter
from unified_trainer.model_io.rwkv_state import are_states
from unified_trainer.model_io.tensor_file import TensorFile
from unified_trainer.utils.errors import InputError, RunError

_SWITCHES = {"RWKV_V7_ON": "1", "RWKV_JIT_ON": "0", "RWKV_CUDA_ON": "0", "RWKV_DE_VERSION": "0"}
_PROGRAM = """
import json, sys
import numpy, torch

# The package scripts RWKV-7 whatever its switch says, and newer releases of torch cannot.
torch.jit.ScriptModule = torch.nn.Module
torch.jit.script = torch.jit.script_method = lambda function: function
from rwkv.model import RWKV
from rwkv.utils import PIPELINE

job = json.load(sys.stdin)
model = RWKV(job["model"].removesuffix(".pth"), "cpu fp32")
state, tuned = model.generate_zero_state(), torch.load(job["states"], "cpu", weights_only=True, mmap=True)
for block in range(model.n_layer):
    state[3 * block + 1] = tuned.get(f"blocks.{block}.att.time_state", state[3 * block + 1]).float()
ids = PIPELINE(model, "rwkv_vocab_v20230424").encode(job["text"]) if job["text"] else []
numpy.savez(job["answers"], logits=model.forward(job["ids"], state, True)[0].numpy(), ids=ids)
"""
"""It runs in a process of its own, since the package reads its switches, and sets torch's, on import."""


def rwkv_consumer(job: Export) -> Consumer:
    if job.out.suffix != ".pth":
        raise InputError(
            f"`--verify` asks the `rwkv` package, which reads only .pth files, but OUT is {job.out}. Give it "
            "a name that ends in .pth, or leave the flag out."
        )
    return Consumer("rwkv", [name for name in ("torch", "rwkv") if not find_spec(name)], _ask)


def describe_rwkv_file(out: Path) -> Written:
    specs = TensorFile.open(out).specs
    dtypes = {spec.dtype for spec in specs.values()}
    narrowest = next((dtype for dtype in ("bfloat16", "float16") if dtype in dtypes), "float32")
    return Written("rwkv", narrowest, are_states(specs))


def _ask(job: Export, questions: Questions) -> Answers:
    with tempfile.TemporaryDirectory(dir=job.out.parent if job.is_adapter else None) as folder:
        answers = Path(folder, "answers.npz")
        asked = {
            "model": str(_base_file(job, Path(folder)) if job.is_adapter else job.out),
            "states": str(job.out),
            "text": questions.untidy if questions.has_world_ids else None,
            "ids": questions.text_ids,
            "answers": str(answers),
        }
        done = subprocess.run(
            [sys.executable, "-P", "-c", _PROGRAM],  # With -P, it imports nothing from the working folder.
            input=json.dumps(asked),
            env=os.environ | _SWITCHES,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode:
            raise RunError(done.stderr.strip().rpartition("\n")[2] or f"it ended with {done.returncode}")
        with np.load(answers) as found:
            ids, logits = found["ids"].tolist() or None, found["logits"]
    notes = ["was handed the tuned state, which it does not load by itself"]
    has_state = getattr(job.saved.config, "initial_state", False)
    return Answers(ids, questions.text_ids, logits, stops=None, notes=notes if has_state else ())


def _base_file(job: Export, folder: Path) -> Path:
    """Return the base of a file of states as a .pth file. If it is none, it is written into the folder."""
    base = job.saved.base
    assert base is not None
    if isinstance(base, RWKVFile) and base.path.suffix == ".pth":
        return base.path
    whole = replace(job, saved=base, out=folder / "base.pth", dtype="float32", ema=False, adapter_only=False)
    rwkv_exporter(whole)(whole.out, whole)
    return whole.out

"""Helpers for all tests. They import no framework."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from unified_trainer import load_config, train
from unified_trainer.engine.protocol import BUFFERS, WEIGHTS
from unified_trainer.engine.recipe import INFERENCE, Recipe
from unified_trainer.models import FAMILIES
from unified_trainer.models.families import GPT2Config, LlamaConfig
from unified_trainer.plugins.backends import find_backend
from unified_trainer.utils.hardware import has_usable_cuda

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
DEADLINE = 300
"""Seconds after which a process that a test started is killed."""


def _count_gpus():
    if not has_usable_cuda():
        return 0
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return len(visible.split(","))
    return max(1, len(list(Path("/dev").glob("nvidia[0-9]*"))))


GPUS = _count_gpus()
"""The number of NVIDIA GPUs that the tests can use."""
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
"""Variables that keep a new process off them."""

TIMINGS = ("tokens_per_second", "data_wait", "mfu")
SIZES = {"layers": 2, "width": 32, "heads": 4, "context_length": 16}
MODELS = {
    **{
        name: family(**{key: SIZES[key] for key in SIZES.keys() & family.model_fields})
        for name, family in FAMILIES.items()
    },
    "llama-grouped-tied": LlamaConfig(
        **SIZES, kv_heads=2, tie_embeddings=True, rope_theta=500, norm_eps=1e-3
    ),
    "gpt2-untied": GPT2Config(**SIZES, tie_embeddings=False, ffn_width=48, norm_eps=1e-3),
    "smollm3-unlike": FAMILIES["smollm3"](
        **SIZES, kv_heads=2, rope_theta=500, nope_layers=[0], sliding_window=5
    ),
    "gemma4-all": FAMILIES["gemma4"](
        **SIZES | {"layers": 3},
        **{"full_layers": [1], "sliding_window": 5, "global_head_size": 16, "shared_kv_layers": 1},
        **{"layer_input_width": 8, "experts": 4, "logit_cap": 3},
    ),
    "qwen3_5_moe-all": FAMILIES["qwen3_5_moe"](**SIZES, full_layers=[1], linear_key_heads=2, experts=4),
    "gpt_oss-all": FAMILIES["gpt_oss"](**SIZES, kv_heads=2, sliding_window=5, experts=4, swiglu_limit=1),
}
"""Every registered family under its `model.type`, and some with options."""
EVERY_LAYER = [
    "llama",
    "gpt2",
    "rwkv7",
    "llama-grouped-tied",
    "smollm3-unlike",
    "gemma4-all",
    "qwen3_5_moe-all",
    "gpt_oss-all",
]
"""Few models that have every kind of layer between them. The other families are made of the same."""

TINY = """\
model: {layers: 1, width: 16, heads: 2}
data: {seq_len: 16}
optimizer: {learning_rate: 1e-2, warmup_steps: 3, weight_decay: 0.1}
training: {max_steps: 12, batch_size: 8, log_interval: 1, precision: fp32}
"""
"""With the `text` fixture, an epoch has 63 rows, the last one short, and 8 steps, the last one not full."""


class SkippedModule(pytest.Module):
    """Stands in for a file of tests that could not be imported."""

    @classmethod
    def because(cls, reason, path, parent):
        module = cls.from_parent(parent, path=path)
        module.reason = reason
        return module

    def collect(self):
        pytest.skip(self.reason)


def write_text(path, size, words=("the", "loom", "weaves", "a", "long", "red", "thread", "at", "dawn.\n")):
    picks = np.random.RandomState(0).choice(words, size)
    path.write_bytes(" ".join(picks).encode()[:size])
    return path


def variables_for(devices):
    """Return the variables that put a new process on CPU devices, if its run needs more GPUs than exist."""
    return ON_CPU if 0 < GPUS < devices else {}


def run_python(*arguments, cwd=None, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, cwd=cwd, **options)


def cli(*arguments, **options):
    return run_python("-m", "unified_trainer", *arguments, **options)


def write_birds(path):
    rows = (f"{'abc'[at % 3]},{at % 3 + at % 7 / 10},{'xy'[at % 2]}\n" for at in range(60))
    path.write_text("species,bill,island\n" + "".join(rows))


def write_questions(path):
    rows = [{"question": f"{a} + {b}?", "answer": f"It is {a + b}."} for a in range(10) for b in range(10)]
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def shell(script, cwd, deadline=DEADLINE):
    """Run commands as a user would, with this environment's programs on the path. All must succeed."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command, env = ["bash", "-e", "-c", script], os.environ | {"PATH": path}
    with subprocess.Popen(command, cwd=cwd, env=env, start_new_session=True, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=deadline)
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, f"{script}\n{errors}"
    return output


@dataclass
class Runs:
    folder: Path
    text: Path
    backend: str

    def arguments(self, name, *overrides):
        """What follows `unified-trainer train`."""
        config = self.folder / "tiny.yaml"
        config.write_text(TINY)
        where = [f"output_dir={self.folder / name}", f"data.train={self.text}", f"backend={self.backend}"]
        return [str(config), *where, *overrides]

    def config(self, name, *overrides):
        return load_config(*self.arguments(name, *overrides))

    def train(self, name, *overrides, stop_at=None):
        return train(self.config(name, *overrides), stop_at=stop_at, progress=False)

    def rows(self, name):
        """Without the timings, which no two runs share."""
        lines = (self.folder / name / "metrics.jsonl").read_text().splitlines()
        rows = [json.loads(line, parse_constant=_not_strict) for line in lines]
        return [{key: value for key, value in row.items() if key not in TIMINGS} for row in rows]

    def numbers(self, name):
        """The rows without their texts, which `pytest.approx` does not take."""
        return [{key: x for key, x in row.items() if not isinstance(x, str)} for row in self.rows(name)]

    def assert_close(self, one, other, tolerance):
        expected = [pytest.approx(row, rel=tolerance, abs=tolerance) for row in self.numbers(other)]
        assert expected and self.numbers(one) == expected

    def failures(self, name):
        """For each step, whether its gradient was not finite or its loss had exploded."""
        return [row["grad_norm"] is None or row["loss"] > 100 for row in self.rows(name)]

    def column(self, name, key="loss"):
        return [row[key] for row in self.rows(name) if key in row]

    def saved(self, name):
        names = (path.name.removeprefix("checkpoint-") for path in (self.folder / name).glob("checkpoint-*"))
        return sorted(int(step) for step in names if step.isdigit())

    def manifest(self, name, step):
        return json.loads((self.folder / name / f"checkpoint-{step}" / "manifest.json").read_text())

    def tensors(self, name, step):
        files = (self.folder / name / f"checkpoint-{step}").glob("*.safetensors")
        return {(file.stem, key): value for file in files for key, value in load_file(file).items()}

    def is_exact(self, name, step):
        """Whether its device repeats itself. MLX's GPUs and MPS add an embedding's gradient in any order."""
        manifest = self.manifest(name, step)
        device = manifest["environment"]["device"]
        return device == "cpu" or (manifest["backend"] != "mlx" and device != "mps")

    def assert_identical(self, one, other, step, keys=("updates", "loop", "data")):
        """To the last bit where the device repeats itself, and else as closely as two backends agree."""
        first, second = self.tensors(one, step), self.tensors(other, step)
        assert first and first.keys() == second.keys()
        if is_exact := self.is_exact(one, step):
            assert self.rows(one) == self.rows(other)
            assert [key for key in first if first[key].tobytes() != second[key].tobytes()] == []
        else:
            assert self.numbers(one) == [pytest.approx(row, rel=1e-3) for row in self.numbers(other)]
            for key, tensor in first.items():
                np.testing.assert_allclose(tensor, second[key], rtol=1e-3, atol=1e-3, err_msg=str(key))
        for key in keys:
            if is_exact or key != "loop":  # It has the best loss.
                assert self.manifest(one, step)[key] == self.manifest(other, step)[key]


def _not_strict(constant):
    raise AssertionError(f"{constant} is not strict JSON")


def snapshot(folder):
    """Older releases of filelock touch the empty lock file as they take it."""
    return {
        path: (path.read_bytes(), path.name != ".lock" and path.stat().st_mtime_ns)
        for path in folder.rglob("*")
        if path.is_file()
    }


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def lively_weights(model):
    """Unlike initial values, these have no zero bias or unit scale, and give attention something to do."""
    random = np.random.RandomState(1)
    return {p.name: random.normal(p.mean, 0.2, p.shape).astype(np.float32) for p in model.parameters()}


def inference_recipe(model):
    return Recipe.create(model.trained(), *INFERENCE)


def language_engine(backend, model, recipe=None):
    engine = find_backend(backend).load().build_engine(model, recipe or inference_recipe(model))
    for name, value in lively_weights(model).items():
        engine.write(WEIGHTS if name in engine.layouts()[WEIGHTS].stored else BUFFERS, name, value)
    return engine


def random_batch(rows=3, length=16):
    tokens = np.random.RandomState(2).randint(256, size=(rows, length + 1)).astype(np.int32)
    labels = tokens[:, 1:].copy()
    labels[0, length // 2 :] = -100
    return {"input_ids": tokens[:, :-1].copy(), "labels": labels}


def cross_entropy(logits, labels):
    """The loss of each target, in float64."""
    logits = logits[labels != -100].astype(np.float64)
    return np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(logits)), labels[labels != -100]]


def orthogonal(matrix):
    """What Muon's iterations make of a matrix, through its singular values."""
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right

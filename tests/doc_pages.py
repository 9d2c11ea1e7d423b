"""Runs the code blocks of the manual's pages as a reader would, but with tiny models."""

import re
import shutil

from support import ROOT, run_python, shell, write_birds, write_questions, write_text
from unified_trainer import load_config

QUICK = {
    ("README.md", "docs/generation.md"): "pretrain/checkpoint-300",
    ("docs/compression.md",): "rwkv/checkpoint-30",
    ("docs/data.md", "docs/evaluation.md", "docs/dataloaders.md"): "sums/checkpoint-5",
    ("docs/chats.md",): "colours/checkpoint-2",
    ("docs/python.md",): "notebook/checkpoint-22",
    ("docs/models.md",): "gemma/checkpoint-10",
    ("docs/watching.md",): "eager/checkpoint-30",
}
"""Pages whose commands run in this order in one folder, and something that they leave in `runs/`."""
SLOW = {
    ("docs/training.md", "docs/checkpoints.md"): "pretrain/checkpoint-320",
    ("docs/rwkv7.md",): "tuned/checkpoint-30",
    ("docs/dataflow.md", "docs/jax.md", "docs/mlx.md", "docs/own-model.md"): "ported/checkpoint-90",
    ("docs/experiments.md", "docs/tables.md", "docs/experiments-code.md"): "clipped/fold_index=0/mlp",
    ("docs/fine-tuning.md", "docs/export.md"): "finetune/checkpoint-30",
    ("docs/rwkv7-tuning.md",): "qlora/checkpoint-30",
    ("docs/devices.md",): "experts/checkpoint-40",
    ("docs/fine-tuning.md", "docs/other-models.md", "docs/quantization.md"): "qlora/checkpoint-10",
    ("docs/from-trl.md", "docs/from-transformers.md"): "sft/checkpoint-5",
    ("docs/from-lightning.md", "docs/from-mlx-lm.md"): "pretrain/checkpoint-10",
}
"""The same, for `tests/slow`."""
WITH_LLAMA_CPP = ("docs/shipping.md", "docs/objectives.md")
"""`tests/llama_cpp` runs their commands."""
CHECKED_ELSEWHERE = re.compile(r"pip install|activate|benchmarks/")
"""`.ci/run` and the sessions `package` and `slow` install and measure."""

HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LLAMA = {"layers": 1, "width": 16, "seq_len": 16, "batch_size": 4}
_RWKV = _LLAMA | {"width": 64, "max_steps": 40}
_SIZES = {
    "examples/llama.yaml": _LLAMA,
    "examples/rwkv7.yaml": _RWKV,
    "pretrain.yaml": _LLAMA,
    "rwkv.yaml": _RWKV,
    "grpo.yaml": {"num_generations": 2, "batch_size": 2},
}
_SMALL_MODELS = "[{type: mlp, max_epochs: 2}, logistic, {type: random_forest, n_estimators: 3}]"


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


class Reader:
    """A folder with the files that the pages ask for. `base` stands in for the model on the Hub."""

    def __init__(self, folder, base):
        self.folder, self.base = folder, str(base)
        for config in shutil.copytree(ROOT / "examples", folder / "examples").glob("*.yaml"):
            self._shrink(config)
        write_birds(folder / "penguins.csv")
        write_questions(folder / "questions.jsonl")
        for name in ("train.txt", "tinyshakespeare.txt"):
            write_text(folder / name, 5000)

    def follow(self, *pages):
        """Run the pages' blocks in order, and return what their shell commands print."""
        output = ""
        for language, code in (block for page in pages for block in blocks(page)):
            code = code.replace(HUB_MODEL, self.base).replace("[mlp, logistic, random_forest]", _SMALL_MODELS)
            if language == "sh" and not CHECKED_ELSEWHERE.search(code):
                output += self._run_commands(code)
            elif language == "python" and (file := re.match(r"# (\S+\.py)\n", code)):
                (self.folder / file[1]).write_text(code)
            elif language == "python":
                done = run_python("-c", code, cwd=self.folder)
                assert done.returncode == 0, done.stderr
            elif language == "yaml":
                (self.folder / "shown.yaml").write_text(code)
                load_config(self.folder / "shown.yaml")
        return output

    def _run_commands(self, script):
        """Run a block, and shrink each config that `init` writes before the next command reads it."""
        output = ""
        for part in filter(None, re.split(r"^(unified-trainer init \w+\n)", script, flags=re.MULTILINE)):
            shell(f"exec </dev/null >output\n{part}", self.folder)
            output += (self.folder / "output").read_text(errors="replace")  # A random model writes any bytes.
            if part.startswith("unified-trainer init"):
                self._shrink(self.folder / f"{part.split()[-1]}.yaml")
        return output

    def _shrink(self, config):
        text = config.read_text()
        for name, value in _SIZES.get(config.relative_to(self.folder).as_posix(), {}).items():
            text, count = re.subn(rf"\b{name}: \d+", f"{name}: {value}", text)
            assert count == 1
        if HUB_MODEL in text:
            text = text.replace(HUB_MODEL, self.base).replace("training:", "training:\n  jit_compile: false")
        config.write_text(text)

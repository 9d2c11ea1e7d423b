"""The commands of docs/shipping.md and docs/objectives.md, on tiny runs."""

import re
import shutil

import pytest

from bases import save_base
from objective_runs import files_in_the_docs
from support import ROOT, shell
from unified_trainer import export

pytest.importorskip("peft")


def run_page(name, folder):
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs" / name).read_text(), re.M | re.S)
    shell("\n".join(["exec </dev/null >output", *blocks]), folder)
    return (folder / "output").read_text(errors="replace")  # A random model writes any bytes.


def test_tuning_goes_through_dpo_and_grpo_to_a_verified_file(tunes):
    folder = tunes.folder
    save_base("llama", folder / "base", max_position_embeddings=512, intermediate_size=64)
    for config in shutil.copytree(ROOT / "examples", folder / "examples").glob("*.yaml"):
        text = re.sub("pretrained: .*", "pretrained: base", config.read_text())
        config.write_text(re.sub(r"(max_steps|max_tokens|num_generations): \d+", r"\1: 2", text))
    for name, code in files_in_the_docs().items():
        (folder / name).write_text(code)
    assert re.search(r"^llama.cpp +same +within .* same$", run_page("objectives.md", folder), re.M)
    export(folder / "runs" / "dpo", folder / "dpo", dtype="bf16")
    card = (folder / "dpo" / "README.md").read_text()
    assert f"DPO loss was {tunes.column('runs/dpo', 'eval_loss')[-1]:.4f}" in card and "type: dpo" in card
    assert "Completions in training" in (folder / "grpo.html").read_text()
    for run, key in {
        "dpo": "eval_accuracy",
        "student": "kl",
        "brief": "reward_brevity",
        "orpo": "accuracy",
    }.items():
        assert tunes.column(f"runs/{run}", key)


def test_the_commands_run_in_order(bases, tunes):
    tunes.train("runs/finetune", f"model.pretrained={bases['llama']}", "model.lora={rank: 2}", stop_at=1)
    output = run_page("shipping.md", tunes.folder)
    assert re.findall(r"^(\S+) +same +within .* same$", output, re.M)[:3] == [
        *["llama.cpp"] * 2,
        "Transformers",
    ]
    assert "FROM ./model.gguf" in (tunes.folder / "ship" / "Modelfile").read_text()

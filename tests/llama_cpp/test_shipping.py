"""The commands of docs/shipping.md and docs/objectives.md, on tiny runs."""

import re

import pytest

from bases import save_base
from doc_pages import Reader
from unified_trainer import export

pytest.importorskip("peft")


@pytest.mark.slow
def test_tuning_goes_through_dpo_and_grpo_to_a_verified_file(tunes):
    folder = tunes.folder
    save_base("llama", folder / "base", max_position_embeddings=512, intermediate_size=64)
    output = Reader(folder, folder / "base").follow("docs/objectives.md")
    assert re.search(r"^llama.cpp +same +within .* same$", output, re.M)
    export(folder / "runs" / "dpo", folder / "dpo", dtype="bf16")
    card = (folder / "dpo" / "README.md").read_text()
    assert f"DPO loss was {tunes.column('runs/dpo', 'eval_loss')[-1]:.4f}" in card and "type: dpo" in card
    assert "Completions in training" in (folder / "grpo.html").read_text()
    for run, key in {
        "dpo": "eval_accuracy",
        "grpo": "eval_sums_last_number",
        "student": "kl",
        "brief": "reward_brevity",
        "orpo": "accuracy",
    }.items():
        assert tunes.column(f"runs/{run}", key)


def test_the_commands_run_in_order(bases, tunes):
    tunes.train("runs/finetune", f"model.pretrained={bases['llama']}", "model.lora={rank: 2}", stop_at=1)
    output = Reader(tunes.folder, bases["llama"]).follow("docs/shipping.md")
    assert re.findall(r"^(\S+) +same +within .* same$", output, re.M)[:3] == [
        *["llama.cpp"] * 2,
        "Transformers",
    ]
    assert "FROM ./model.gguf" in (tunes.folder / "ship" / "Modelfile").read_text()

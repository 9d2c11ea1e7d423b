"""Exports give their run's held-out loss in Transformers 5 and 4.57, PEFT and mlx-lm."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from bases import save_published, their_logits
from support import FIXTURES, Runs, cross_entropy, run_python
from unified_trainer import RunConfig, train
from unified_trainer.jobs.export.export import export

pytestmark = pytest.mark.slow

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "A loom holds the warp under tension, so that the weft can pass over and under it, 36 times a minute."
HELD_OUT = "The weft passes under the warp, which a loom holds under tension. It does so 12 times."
CHAT = [{"role": "user", "content": "What is a loom for?"}]
ROUNDING = 1e-4
"""Of a loss in fp32. Rounding the merge to bf16 moves it by far more."""

IN_TRANSFORMERS_4 = """
import json, sys, torch, transformers
assert transformers.__version__.startswith("4.57.")
folder, text, chat = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
found = {"ids": tokenizer(text).input_ids, "eos": tokenizer.eos_token_id}
if tokenizer.chat_template:
    found["chat"] = tokenizer.apply_chat_template(json.loads(chat), add_generation_prompt=True)
if not transformers.utils.find_adapter_config_file(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = torch.tensor([found["ids"] + [found["eos"] or 0]])
    found["loss"] = model(ids, labels=ids).loss.item()
print(json.dumps(found))
"""


def in_transformers_4(folder):
    """Returns the loss of a whole model, once the tokenizer has given the ids that it does in version 5."""
    if not (path := os.environ.get("TRANSFORMERS_4_PATH")):
        pytest.skip("needs TRANSFORMERS_4_PATH, a folder with Transformers 4.57, as `nox -s slow` sets it")
    arguments = folder, HELD_OUT, json.dumps(CHAT)
    done = run_python("-c", IN_TRANSFORMERS_4, *arguments, env=os.environ | {"PYTHONPATH": path})
    assert done.returncode == 0, done.stderr
    found, tokenizer = json.loads(done.stdout), AutoTokenizer.from_pretrained(folder)
    assert (found["ids"], found["eos"]) == (tokenizer(HELD_OUT).input_ids, tokenizer.eos_token_id)
    if tokenizer.chat_template:
        assert found["chat"] == tokenizer.apply_chat_template(CHAT, add_generation_prompt=True).input_ids
    return found.get("loss")


def tiny_experts(folder):
    """Transformers 5 respells its `rope_theta` and `num_experts`. It has SmolLM2's tokenizer."""
    save_published("qwen3_moe", folder, vocab_size=49152, eos_token_id=2)
    for name in (
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "vocab.json",
        "merges.txt",
    ):
        shutil.copyfile(f"{snapshot_download(INSTRUCT, allow_patterns=name)}/{name}", folder / name)
    return folder


@pytest.mark.parametrize("case", ["smollm2-llama", "smollm2-transformers", "experts-transformers"])
def test_exports_give_the_runs_loss(case, tmp_path):
    import mlx.core as mx
    import mlx_lm
    from peft import AutoPeftModelForCausalLM

    name, _, family = case.partition("-")
    base = INSTRUCT if name == "smollm2" else tiny_experts(tmp_path / "base")
    tokenizer = AutoTokenizer.from_pretrained(base)
    ids = np.array([[*tokenizer(HELD_OUT).input_ids, tokenizer.eos_token_id]], np.int32)  # As a document ends
    (tmp_path / "train.txt").write_text(TEXT * 2)
    (tmp_path / "held-out.jsonl").write_text(json.dumps({"text": HELD_OUT}))
    config = RunConfig(
        output_dir=tmp_path / "run",
        backend="torch",
        model={"type": family, "pretrained": base, "lora": {}},
        data={"train": tmp_path / "train.txt", "validation": tmp_path / "held-out.jsonl", "seq_len": 48},
        optimizer={
            "learning_rate": 2e-4 if name == "smollm2" else 1e-2,
            "warmup_steps": 0,
            "schedule": "constant",
        },
        training={"max_steps": 5, "batch_size": 1},
    )
    train(config, progress=False)
    own = Runs(tmp_path, None, None).column("run", "eval_loss")[-1]
    export(tmp_path / "run", merged := tmp_path / "hf", format="hf")
    export(tmp_path / "run", adapter := tmp_path / "peft", format="peft")
    export(tmp_path / "run", narrow := tmp_path / "bf16", format="hf", dtype="bf16")

    def loss(logits):
        return cross_entropy(logits[:, :-1], ids[:, 1:]).mean()

    def loss_in(auto, folder, **options):
        return loss(their_logits(auto.from_pretrained(folder, **options), ids))

    losses = {
        "Transformers": loss_in(AutoModelForCausalLM, merged),
        "PEFT": loss_in(AutoPeftModelForCausalLM, adapter, dtype=torch.float32),
        "mlx-lm": loss(np.array(mlx_lm.load(str(merged))[0](mx.array(ids)))),
        "Transformers 4.57": in_transformers_4(merged),
    }
    in_transformers_4(adapter)
    untrained, rounded = (loss_in(AutoModelForCausalLM, one, dtype=torch.float32) for one in (base, narrow))
    shown = {"the run": own, **losses, "rounded to bf16": rounded, "the base": untrained}
    print(f"\n{case}:", ", ".join(f"{tool} {value:.6f}" for tool, value in shown.items()))
    assert abs(untrained - own) > 10 * ROUNDING
    assert losses == pytest.approx(dict.fromkeys(losses, own), abs=ROUNDING)


@pytest.mark.parametrize("run", ["tuned-v1/full", "v1/run"])
def test_the_tokenizer_of_a_run_without_source_files_loads_in_transformers_4(run, tmp_path):
    export(FIXTURES / run, tmp_path, format="hf")
    in_transformers_4(tmp_path)

"""QLoRA beside TRL with bitsandbytes, for every family on every backend, and on several devices."""

import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from adapters import LORA, assert_relay_is_unbroken
from bases import BASES, NEWER_BASES, Bases, FineTunes, save_published
from ranks import assert_alike, finish
from unified_trainer import RunConfig, train
from unified_trainer.loggers.files import read_rows

pytestmark = pytest.mark.slow

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOUR_BITS = "model.quantization={bits: 4, group_size: 32}"
STEPS, RATE = 30, 2e-4
CHAT = [
    {"role": "user", "content": "A loom has 3 frames of 12 threads. How many threads is that?"},
    {"role": "assistant", "content": "Each frame holds a dozen, so 3 x 12 = 36 threads wait for the weft."},
]


@pytest.fixture
def tunes(tmp_path, text):
    return FineTunes(tmp_path, text, "torch")


def test_a_run_on_nf4_follows_trl_with_bitsandbytes(tmp_path):
    """Both start from one adapter, and every step has the one example, so no order of the data matters."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.float32,
    )
    model = AutoModelForCausalLM.from_pretrained(INSTRUCT, quantization_config=nf4, dtype=torch.float32)
    model.save_pretrained(base := tmp_path / "nf4")
    AutoTokenizer.from_pretrained(INSTRUCT).save_pretrained(base)
    arguments = SFTConfig(
        tmp_path / "trl",
        model_init_kwargs={"dtype": torch.float32},
        **{"max_steps": STEPS, "per_device_train_batch_size": 1, "logging_steps": 1, "save_strategy": "no"},
        **{"learning_rate": RATE, "lr_scheduler_type": "constant", "gradient_checkpointing": False},
        **{"bf16": False, "use_cpu": True, "report_to": "none"},
    )
    rows = Dataset.from_list([{"prompt": CHAT[:1], "completion": CHAT[1:]}])
    adapter = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = SFTTrainer(str(base), arguments, train_dataset=rows, peft_config=adapter)
    trainer.model.save_pretrained(tmp_path / "start")
    [batch] = trainer.get_train_dataloader()
    trainer.train()
    theirs = [row["loss"] for row in trainer.state.log_history if "loss" in row]

    # TRL also trains the newline after the stop token, so we take its tokens and labels.
    record = {name: batch[name][0].tolist() for name in ("input_ids", "labels")}
    (data := tmp_path / "rows.jsonl").write_text(json.dumps(record) + "\n")
    config = RunConfig(
        output_dir=tmp_path / "run",
        model={"pretrained": tmp_path / "start"},
        data={"train": data, "seq_len": 96},
        optimizer={"learning_rate": RATE, "schedule": "constant", "warmup_steps": 0, "weight_decay": 0},
        training={"max_steps": STEPS, "batch_size": 1, "log_interval": 1, "precision": "fp32"},
    )
    for backend, stop_at in (("mlx", 10), ("jax", 20), ("torch", None)):
        train(config.model_copy(update={"backend": backend}), stop_at=stop_at, progress=False)
    ours = [row["loss"] for row in read_rows(tmp_path / "run")]
    print(f"From {ours[0]:.4f} to {ours[-1]:.4f}, within {np.abs(np.subtract(ours, theirs)).max():.1e}.")
    assert ours[-1] < ours[0] - 1
    assert_allclose(ours, theirs, rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", [*BASES, *NEWER_BASES])
def test_each_family_goes_from_mlx_over_jax_to_torch(tunes, name):
    assert_relay_is_unbroken(tunes, Bases(tunes.folder)[name], FOUR_BITS)


def test_a_run_with_experts_changes_devices(tunes):
    base = save_published("qwen3_moe", tunes.folder / "base", moe_intermediate_size=32)
    settings = f"model.pretrained={base}", LORA, FOUR_BITS, "training.max_steps=5"
    tunes.train("whole", *settings)
    legs = [("torch", "fsdp"), ("jax", "fsdp"), ("mlx", "data"), ("lightning", "fsdp"), ("torch", "data")]
    for step, (backend, strategy) in enumerate(legs, 1):
        spread = f"backend={backend}", f"parallel={{devices: 2, strategy: {strategy}}}"
        finish(tunes, "run", *settings, *spread, *[f"--stop-at={step}"] * (step < len(legs)))
    assert_alike(tunes, "run", "whole")

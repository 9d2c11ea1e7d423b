"""TRL's `DPOTrainer` or `GRPOTrainer`, without activation checkpointing, saving or reporting.

The options are those of its config, and `rows` at a time and the kind of `attention`.
"""

import tempfile
import time
from typing import Any

import objective_workload as w  # isort: skip (it sets the allocator up, so it comes first)

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

step_ends: list[float] = []
sampled: list[int] = []


class Timer(TrainerCallback):
    def on_step_end(self, *_: Any, **__: Any) -> None:
        step_ends.append(time.perf_counter())


class TimedDPOTrainer(DPOTrainer):
    """Times the reference's pass, if that is made before the first step."""

    reference_seconds = 0.0

    def _precompute_ref_logps(self, *arguments: Any, **options: Any) -> Dataset:
        start = time.perf_counter()
        scored = super()._precompute_ref_logps(*arguments, **options)
        self.reference_seconds += time.perf_counter() - start
        return scored


def counted_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    sampled[:] = map(len, completion_ids)
    return w.place(completion_ids)


options = dict(w.OPTIONS)
rows = options.pop("rows")
options |= {
    "model_init_kwargs": {"dtype": torch.float32, "attn_implementation": options.pop("attention", "sdpa")},
    "max_steps": 2,
    "per_device_train_batch_size": rows,
    "gradient_accumulation_steps": (len(w.RECORDS) if w.KIND == "dpo" else w.GROUP) // rows,
    "learning_rate": w.RATE,
    "optim": "adamw_torch_fused",
    "gradient_checkpointing": False,
    "bf16": False,
    "use_cpu": not torch.accelerator.is_available(),
    "logging_strategy": "no",
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
common = {
    "train_dataset": Dataset.from_list(w.RECORDS),
    "peft_config": LoraConfig(
        r=w.RANK, lora_alpha=w.ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"
    ),
    "callbacks": [Timer()],
}
with tempfile.TemporaryDirectory() as folder:
    if w.KIND == "dpo":
        trainer = TimedDPOTrainer(w.MODEL, args=DPOConfig(folder, **options), **common)
    else:
        options |= {"num_generations": w.GROUP, "max_completion_length": w.MAX_TOKENS}
        options["generation_kwargs"] = {"min_new_tokens": w.MAX_TOKENS}
        trainer = GRPOTrainer(w.MODEL, counted_reward, GRPOConfig(folder, **options), **common)
    trainer.train()
w.print_result(step_ends, getattr(trainer, "reference_seconds", 0), sum(sampled))

"""Transformers' Trainer on a workload of `families.py`, as `PEER FOLDER`. It prints each step's tokens/s.

It has SDPA, the grouped product for experts, the fused AdamW, data in memory, and no saving or reporting.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

from unified_trainer.utils.allocator import tune_malloc


class Meter(TrainerCallback):
    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.times.append(time.perf_counter())


tune_malloc()  # The allocator settings of our command line, so that they give us no edge.
folder, meter = Path(sys.argv[1]), Meter()
ours = json.loads((folder / "run.json").read_text())
steps, rows, length = ours["training"]["max_steps"], ours["training"]["batch_size"], ours["data"]["seq_len"]
config, options = AutoConfig.from_pretrained(folder, use_cache=False), {"attn_implementation": "sdpa"}
if ours["model"].get("experts"):
    config.output_router_logits = True  # For the balancing loss, which we take too
    options["experts_implementation"] = "grouped_mm"
model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, **options)
arguments = TrainingArguments(
    str(folder / "unused"),
    max_steps=steps,
    per_device_train_batch_size=rows,
    learning_rate=ours["optimizer"]["learning_rate"],
    optim="adamw_torch_fused",
    use_cpu=not torch.accelerator.is_available(),
    logging_nan_inf_filter=False,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
dataset = [
    {"input_ids": ids, "labels": ids} for ids in torch.randint(config.vocab_size, (steps * rows, length))
]
Trainer(model, arguments, train_dataset=dataset, callbacks=[meter]).train()
print(
    json.dumps(
        [rows * length / (end - start) for start, end in zip(meter.times, meter.times[1:], strict=False)]
    )
)

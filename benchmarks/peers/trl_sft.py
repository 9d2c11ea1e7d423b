"""TRL's `SFTTrainer` with SDPA and the fused AdamW, and without activation checkpointing, saving or
reporting."""

import tempfile
import time
from typing import Any

import finetune_workload as w  # isort: skip (it sets the allocator up, so it comes first)

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer


class Timer(TrainerCallback):
    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        print("second pass", time.perf_counter() - self.start)


rows, together = {
    "one-at-a-time": (1, w.EXAMPLES_IN_A_STEP),
    "padded": (2, w.EXAMPLES_IN_A_STEP // 2),
    "packed": (1, 2),
}[w.SETUP]
with tempfile.TemporaryDirectory() as folder:
    arguments = SFTConfig(
        folder,
        model_init_kwargs={"dtype": torch.float32, "attn_implementation": "sdpa"},
        num_train_epochs=2,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=together,
        packing=w.SETUP == "packed",
        max_length=w.SEQ_LEN,
        learning_rate=w.RATE,
        optim="adamw_torch_fused",
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=not torch.accelerator.is_available(),
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    SFTTrainer(
        w.MODEL,
        arguments,
        train_dataset=Dataset.from_list([{"prompt": chat[:1], "completion": chat[1:]} for chat in w.CHATS]),
        peft_config=LoraConfig(
            r=w.RANK, lora_alpha=w.ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
        callbacks=[Timer()],
    ).train()

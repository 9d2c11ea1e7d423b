"""Transformers' Trainer with SDPA, the fused AdamW, data in memory, and no saving or reporting."""

import tempfile
from typing import Any

import workload as w  # isort: skip (it sets the allocator up, so it comes first)

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments


class Report(TrainerCallback):
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.meter = w.Meter()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self.meter.report(logs["loss"])


config = LlamaConfig(
    vocab_size=w.VOCAB,
    hidden_size=w.WIDTH,
    intermediate_size=w.FFN,
    num_hidden_layers=w.LAYERS,
    num_attention_heads=w.HEADS,
    max_position_embeddings=w.SEQ_LEN,
    use_cache=False,
    attn_implementation="sdpa",
)
rows = torch.from_numpy(w.windows()[:, :-1]).long()
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=w.STEPS,
        per_device_train_batch_size=w.BATCH,
        learning_rate=w.RATE,
        weight_decay=w.DECAY,
        warmup_steps=w.WARMUP,
        max_grad_norm=w.CLIP,
        lr_scheduler_type="cosine",
        optim="adamw_torch_fused",
        bf16=w.PRECISION == "bf16",
        use_cpu=not torch.accelerator.is_available(),
        logging_steps=w.LOG_INTERVAL,
        logging_nan_inf_filter=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    Trainer(LlamaForCausalLM(config), arguments, train_dataset=dataset, callbacks=[Report()]).train()

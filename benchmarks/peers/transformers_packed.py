"""Transformers' Trainer on the workload of `gpu.py`, as `PEER FOLDER ROWS sdpa|fastest eager|compiled`.

It finds the documents of a row by their positions. It has the fused AdamW, data in memory, and no saving.
"""

import json
import signal
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainerCallback, TrainingArguments

SECONDS = 270
"""The most that a contender may take, so that the whole benchmark stays under ten minutes."""


def fastest_attention() -> str:
    if not torch.cuda.is_available():
        return "sdpa"  # Flex attention has no backward pass on a CPU.
    return "flash_attention_2" if find_spec("flash_attn") else "flex_attention"


class Meter(TrainerCallback):
    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self.times.append(time.perf_counter())


signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"It took over {SECONDS} seconds."))
signal.alarm(SECONDS)
folder, rows_at_a_time, attention, mode = Path(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:]
ours = json.loads((folder / "config.json").read_text())
sizes, training = ours["model"], ours["training"]
config = LlamaConfig(
    vocab_size=sizes["vocab_size"],
    hidden_size=sizes["width"],
    intermediate_size=sizes["ffn_width"],
    num_hidden_layers=sizes["layers"],
    num_attention_heads=sizes["heads"],
    num_key_value_heads=sizes["kv_heads"],
    max_position_embeddings=sizes["context_length"],
    tie_word_embeddings=True,
    use_cache=False,
)
with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    model = AutoModelForCausalLM.from_config(
        config, attn_implementation=fastest_attention() if attention == "fastest" else attention
    )
packed = {name: torch.from_numpy(array).long() for name, array in np.load(folder / "rows.npz").items()}
dataset = [
    {"input_ids": ids, "position_ids": positions, "labels": ids.where(positions > 0, -100)}
    for ids, positions in zip(packed["input_ids"], packed["position_ids"], strict=True)
]
meter = Meter()
with tempfile.TemporaryDirectory() as output:
    arguments = TrainingArguments(
        output,
        max_steps=training["max_steps"],
        per_device_train_batch_size=rows_at_a_time,
        gradient_accumulation_steps=training["batch_size"] // rows_at_a_time,
        learning_rate=ours["optimizer"]["learning_rate"],
        optim="adamw_torch_fused",
        bf16=True,
        torch_compile=mode == "compiled",
        use_cpu=not torch.cuda.is_available(),
        logging_steps=training["log_interval"],
        logging_nan_inf_filter=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    Trainer(model, arguments, train_dataset=dataset, callbacks=[meter]).train()

tokens_in_a_row = (packed["labels"] != -100).sum().item() / len(dataset)
rates = training["log_interval"] * training["batch_size"] * tokens_in_a_row / np.diff(meter.times)
peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0
print(json.dumps({"rates": rates.tolist(), "peak": peak}))

"""mlx-lm's trainer, on the BLAS that ours gets, with an fp32 copy of the model and no validation."""

import tempfile
import time
from typing import Any

import finetune_workload as w  # isort: skip (it sets the allocator up, so it comes first)
import unified_trainer_mlx.backend  # noqa: F401  # isort: skip (it links MLX to OpenBLAS)

import mlx.core as mx
from huggingface_hub import snapshot_download
from mlx.optimizers import AdamW
from mlx_lm import load
from mlx_lm.tuner import TrainingArgs, linear_to_lora_layers, train
from mlx_lm.tuner.callbacks import TrainingCallback
from mlx_lm.tuner.datasets import CacheDataset, ChatDataset


class Timer(TrainingCallback):
    def on_train_loss_report(self, _: dict[str, Any]) -> None:
        ends.append(time.perf_counter())


model, tokenizer = load(
    snapshot_download(w.MODEL, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["*/*"])
)
model.set_dtype(mx.float32)
mx.eval(model.parameters())
model.freeze()
linear_to_lora_layers(model, len(model.layers), {"rank": w.RANK, "scale": w.ALPHA / w.RANK, "dropout": 0.0})
data = CacheDataset(ChatDataset([{"messages": chat} for chat in w.CHATS], tokenizer, mask_prompt=True))
rows, ends = {"one-at-a-time": 1, "padded": 2}[w.SETUP], []
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArgs(
        batch_size=rows,
        grad_accumulation_steps=w.EXAMPLES_IN_A_STEP // rows,
        iters=2 * len(data) // rows,
        steps_per_report=len(data) // rows,
        steps_per_save=10**9,
        max_seq_length=w.SEQ_LEN,
        adapter_file=f"{folder}/adapters.safetensors",
    )
    train(model, AdamW(w.RATE), data, args=arguments, training_callback=Timer())
print("second pass", ends[1] - ends[0])

"""Our side of `objectives.py`: `train` on torch, with the time that the reference's scores take."""

import logging
import tempfile
import time
from typing import Any

import objective_workload as w  # isort: skip (it sets the allocator up, so it comes first)

from unified_trainer import load_config, train


class Timer(logging.Handler):
    """A callback. It also reads the log, which says when the reference starts to score."""

    def __init__(self) -> None:
        super().__init__()
        self.step_ends: list[float] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage().startswith("Scoring"):
            self.scoring_start = time.perf_counter()

    def on_train_begin(self, run: Any) -> None:
        self.reference_seconds = time.perf_counter() - self.scoring_start if w.KIND == "dpo" else 0

    def on_log(self, run: Any, logs: dict[str, Any]) -> None:
        self.step_ends.append(time.perf_counter())
        self.logs = logs


timer, log = Timer(), logging.getLogger("unified_trainer")
log.setLevel(logging.INFO)
log.addHandler(timer)
sampling = {"rewards": "objective_workload:place", "num_generations": w.GROUP, "max_tokens": w.MAX_TOKENS}
training = {"max_steps": 2, "batch_size": len(w.RECORDS), "log_interval": 1, "precision": "fp32"}
with tempfile.TemporaryDirectory() as folder:
    config = {
        "output_dir": folder,
        "backend": "torch",
        "model": {"pretrained": w.MODEL, "lora": {"rank": w.RANK, "alpha": w.ALPHA}},
        "data": {"train": str(w.DATA), "cache_dir": str(w.DATA.parent / "cache")},
        "objective": {"type": w.KIND} | (sampling if w.KIND == "grpo" else {}),
        "optimizer": {"learning_rate": w.RATE, "warmup_steps": 0},
        "training": training | {"micro_batch_size": w.OPTIONS.get("rows")},
    }
    train(load_config(config), callbacks=[timer], progress=False)
w.print_result(timer.step_ends, timer.reference_seconds, w.GROUP * timer.logs.get("completion_length", 0))

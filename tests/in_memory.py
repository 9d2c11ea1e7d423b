"""Records of each layout, and what a run makes of them. This imports no framework."""

import json
import random
import shutil

import numpy as np

from unified_trainer import load_config, train
from unified_trainer.data.order import Position
from unified_trainer.jobs.data.given import with_data
from unified_trainer.jobs.data.opening import open_data
from unified_trainer.jobs.resolve.config import resolved

SUMS = [(f"{a} + {b} ≟", f"It is {a + b}.") for a in range(6) for b in range(5)]
PAIRS = [{"question": question, "answer": answer} for question, answer in SUMS]
LAYOUTS = {
    "texts": [f"{question}\r\n{answer}\u2028" for question, answer in SUMS],
    "text": [{"text": f"{question} {answer}", "id": at} for at, (question, answer) in enumerate(SUMS)],
    "pairs": PAIRS,
    "chats": [
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
        for question, answer in SUMS
    ],
    "ids": [{"input_ids": [1 + at, 2, 3, 4 + at], "labels": [-100, -100, 3, 4 + at]} for at in range(30)],
}


def settings(folder, name="run", **data):
    return {
        "output_dir": folder / name,
        "model": {"layers": 1, "width": 16, "heads": 2},
        "data": {"seq_len": 32, "cache_dir": folder / "cache", **data},
        "optimizer": {"learning_rate": 1e-2, "warmup_steps": 2},
        "training": {"max_steps": 6, "batch_size": 4, "log_interval": 1, "precision": "fp32"},
    }


def write_jsonl(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def rows_of(folder, train_data=None, validation_data=None, **data):
    """The identities of the data, and the batches of the first steps."""
    config = resolved(with_data(load_config(settings(folder, **data)), train_data, validation_data))
    opened = open_data(config)
    steps = opened.feed.step_batches(Position())
    batches = [{name: array.tolist() for name, array in next(steps).micro_batches[0].items()} for _ in "abc"]
    steps.close()
    return opened.feed.identity, opened.validation and opened.validation.identity, batches


def rows_of_file(folder, records, **data):
    return rows_of(folder, train=write_jsonl(folder / "records.jsonl", records), **data)


class Diary:
    """A callback that notes each event with the run's step, and stops the run after the step `stop_at`."""

    def __init__(self, stop_at=None):
        self.events, self.stop_at = [], stop_at

    def on_train_begin(self, run):
        self.events.append(("begin", run.step, run.last_step, run.config.backend))

    def on_step_end(self, run, logs):
        self.events.append(("step", run.step, logs["loss"]))
        if logs["step"] == self.stop_at:
            run.stop()

    def on_evaluate(self, run, metrics):
        self.events.append(("evaluate", run.step, metrics["eval_loss"]))

    def on_save(self, run, checkpoint_path):
        self.events.append(("save", checkpoint_path.name, (checkpoint_path / "manifest.json").exists()))

    def on_train_end(self, run):
        self.events.append(("end", run.step))


def check_a_run_that_is_stopped_and_goes_on(runs, *overrides):
    """Records in memory with callbacks, in two calls, against the same records in files without any."""
    overrides = (f"backend={runs.backend}", "evaluation.eval_steps=4", "model.dropout=0.1", *overrides)
    folder, held_out = runs.folder, PAIRS[:4]
    files = {"train": PAIRS, "validation": held_out}
    files = {role: write_jsonl(folder / f"{role}.jsonl", records) for role, records in files.items()}
    train(load_config(settings(folder, "whole", **files), *overrides), progress=False)

    diary, rows = Diary(stop_at=3), []
    config = load_config(settings(folder, "parts"), *overrides)
    call = {"validation_data": held_out, "callbacks": [dict.clear, diary, rows.append], "progress": False}
    paused = train(config, train_data=PAIRS, **call)
    assert (paused.step, paused.finished, paused.checkpoint.name) == (3, False, "checkpoint-3")
    shutil.rmtree(folder / "cache")
    assert train(config, train_data=tuple(PAIRS), **call).finished
    runs.assert_identical("whole", "parts", 6)
    lines = (folder / "parts" / "metrics.jsonl").read_text().splitlines()
    assert rows == list(map(json.loads, lines))
    steps = [("step", step, loss) for step, loss in enumerate(runs.column("parts"), 1)]
    first, last = runs.column("parts", "eval_loss")
    assert diary.events == [
        *[("begin", 0, 6, runs.backend), *steps[:3], ("save", "checkpoint-3", True), ("end", 3)],
        *[("begin", 3, 6, runs.backend), steps[3], ("evaluate", 4, first), ("save", "checkpoint-4", True)],
        *[*steps[4:], ("evaluate", 6, last), ("save", "checkpoint-6", True), ("end", 6)],
    ]


class NoisyBatches:
    """A user's data that draws from the global generators, as an augmentation may."""

    def __iter__(self):
        for _ in range(3):
            x = (np.random.normal(size=(4, 3)) + random.random()).astype(np.float32)
            yield x, x.sum(1, keepdims=True)

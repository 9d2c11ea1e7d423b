"""Records of each layout, and what a run makes of them. This imports no framework."""

import json

from unified_trainer import load_config
from unified_trainer.data.order import Position
from unified_trainer.jobs.given_data import with_data
from unified_trainer.jobs.resolve import resolved
from unified_trainer.jobs.run_data import open_data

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

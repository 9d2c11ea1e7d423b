"""Small data files, and what a config makes of them."""

import itertools
import json

from unified_trainer.data.order import Position
from unified_trainer.jobs.data.describe import describe_data
from unified_trainer.jobs.data.opening import open_data
from unified_trainer.jobs.resolve.config import resolve_config


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def texts(path, *values):
    return write_jsonl(path, [{"text": value} for value in values])


def config_of(train, *, batch_size=1, seed=42, **data):
    """Its folder and its cache lie in the working folder."""
    data = {"train": train, "seq_len": 64, "cache_dir": "cache"} | data
    model = {"layers": 1, "width": 16, "heads": 2}
    values = {
        "output_dir": "run",
        "seed": seed,
        "model": model,
        "data": data,
        "training": {"batch_size": batch_size},
    }
    return resolve_config(values, "The config")


def opened(train, **settings):
    return open_data(config_of(train, **settings))


def stored(train, **settings):
    """Each document's text, in the order of the files."""
    data = opened(train, **settings)
    store = data.feed.windows.store
    bounds = itertools.pairwise([0, *store.ends.tolist()])
    return [data.tokenizer.decode(store.tokens[start:end].tolist()) for start, end in bounds]


def shown_with(**defaults):
    """A function that gives each example of some data, with what is trained on in brackets."""

    def shown(path, **settings):
        rows = describe_data(config_of(path, **defaults | settings), samples=99, progress=False).samples
        examples = (runs for row in rows for runs in row)
        return sorted(
            "".join(f"[{text}]" if trained else text for text, trained in runs) for runs in examples
        )

    return shown


def draws(feed, count, position=None):
    return list(itertools.islice(feed.step_batches(position or Position()), count))


def first_bytes(some):
    """Of each row that has targets."""
    rows = (
        pair
        for draw in some
        for batch in draw.micro_batches
        for pair in zip(batch["input_ids"], batch["labels"], strict=True)
    )
    return [int(inputs[0]) for inputs, labels in rows if (labels != -100).any()]

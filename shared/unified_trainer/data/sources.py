"""Opens the data that a config names."""

from dataclasses import dataclass
from fractions import Fraction
from math import ceil
from pathlib import Path

from unified_trainer.config.schema import RunConfig
from unified_trainer.data.feed import ShuffledFeed
from unified_trainer.data.text import Text, open_text, tokenize
from unified_trainer.data.tokenizer import Tokenizer, load_tokenizer
from unified_trainer.data.windows import Windows
from unified_trainer.errors import InputError


@dataclass(frozen=True)
class RunData:
    feed: ShuffledFeed
    validation: Windows | None
    tokenizer: Tokenizer


def open_data(config: RunConfig) -> RunData:
    data, training = config.data, config.training
    near = (config.output_dir, config.checkpoint.branch_from, config.model.pretrained)
    tokenizer = load_tokenizer(data.tokenizer, [path for path in near if path])
    text = tokenize(open_text(data.train, data.encoding, field="data.train"), tokenizer)
    total = len(text.tokens)
    # The split is a stored format. Exact fractions keep it from depending on how a product is rounded.
    end = total - ceil(total * Fraction(str(data.validation_fraction or 0)))
    if end <= data.seq_len:
        held_out = f", and {total - end} of them are held out" if end < total else ""
        raise InputError(
            f"`data.train`: {data.train} is too short. One row needs {data.seq_len + 1} tokens, but it has "
            f"{total}{held_out}. Use a longer file, or lower `data.seq_len`."
        )
    validation = None
    if data.validation is not None:
        other = tokenize(open_text(data.validation, data.encoding, field="data.validation"), tokenizer)
        validation = evaluation_windows(other, data.seq_len, data.validation, "data.validation")
    elif end < total:
        if total - end < 2:
            raise InputError(
                f"`data.validation_fraction` holds out only 1 of the {total} tokens of {data.train}, and "
                "evaluation needs 2. Raise it."
            )
        validation = _windows(text, end, total, data.seq_len)
    micro_batch_size = min(training.micro_batch_size or training.batch_size, training.batch_size)
    feed = ShuffledFeed(
        _windows(text, 0, end, data.seq_len), config.seed, training.batch_size, micro_batch_size
    )
    return RunData(feed, validation, tokenizer)


def evaluation_windows(text: Text, seq_len: int, path: Path, field: str) -> Windows:
    if len(text.tokens) < 2:
        raise InputError(f"`{field}`: {path} is too short: one token predicts nothing. Use a longer file.")
    return _windows(text, 0, len(text.tokens), seq_len)


def _windows(text: Text, start: int, end: int, seq_len: int) -> Windows:
    return Windows(
        text.tokens[start:end], seq_len, f"{text.sha256}[{start}:{end}]/{seq_len}", text.check, text.lengths
    )

"""The time to prepare chats beside Transformers' `apply_chat_template`, and how it grows with their turns.

Usage: python benchmarks/chats.py GSM8K.jsonl [--rounds N] [--turns 150 1500]
"""

import json
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from report import interleave, parser_for, print_heading, print_row, print_table, ratio
from unified_trainer import RunConfig
from unified_trainer.jobs.data.opening import open_data
from unified_trainer.jobs.resolve.config import resolved

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
Chat = list[dict[str, str]]


class Timed(NamedTuple):
    tokens: int
    seconds: float


def ours(path: Path, seq_len: int) -> Timed:
    """Read, check, render, tokenize and store a file."""
    with tempfile.TemporaryDirectory() as cache:
        data = {"train": path, "tokenizer": TOKENIZER, "seq_len": seq_len, "cache_dir": cache}
        config = resolved(
            RunConfig(output_dir="unused", model={"layers": 1, "width": 16, "heads": 2}, data=data)
        )
        start = time.perf_counter()
        return Timed(open_data(config).feed.windows.counts.tokens, time.perf_counter() - start)


def peer(tokenizer: PreTrainedTokenizerBase, chats: list[Chat]) -> Timed:
    """Render and tokenize in one batch, without finding the replies."""
    start = time.perf_counter()
    ids = tokenizer.apply_chat_template(chats, return_dict=False)
    return Timed(sum(map(len, ids)), time.perf_counter() - start)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("pairs", type=Path, help="rows with `question` and `answer`")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--turns", type=int, nargs="+", default=[150, 1500])
    options = parser.parse_args()
    pairs = [
        [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
        for row in map(json.loads, options.pairs.read_text(encoding="utf-8").splitlines())
    ]
    works = {f"{len(pairs):,} pairs": pairs}
    for turns in options.turns:
        works[f"One chat of {turns:,} turns"] = [[pairs[at // 2 % len(pairs)][at % 2] for at in range(turns)]]
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER, model_max_length=2**18)
    print_heading("transformers", "tokenizers", "jinja2")
    print_table("Work", "Tokens", "Seconds", "µs a token", "Our time over the peer's")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "chats.jsonl")
        for name, chats in works.items():
            path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
            seq_len = 2**10 if chats is pairs else 2**18
            contenders = {"ours": partial(ours, path, seq_len), "peer": partial(peer, tokenizer, chats)}
            interleave(contenders, 1)  # Loads the tokenizer and compiles the template.
            own, other = interleave(contenders, options.rounds).values()
            times = [[one.seconds for one in side] for side in (own, other)]
            tokens, seconds = own[0].tokens, statistics.median(times[0])
            print_row(name, f"{tokens:,}", f"{seconds:.3f}", f"{1e6 * seconds / tokens:.1f}", ratio(*times))


if __name__ == "__main__":
    main()

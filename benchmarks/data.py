"""Text data: the first pass and reading from the store beside `datasets`, how they scale, and padding.

Usage: python benchmarks/data.py TEXT [--pairs GSM8K.jsonl] [--rounds N] [--megabytes 10 100]

No text repeats, since that would flatter our cache of words. Beside TEXT, which is prose, it takes code: each
distinct line of the Python files that are installed.
"""

import argparse
import itertools
import json
import statistics
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from report import (
    interleave,
    parser_for,
    print_heading,
    print_row,
    print_table,
    ratio,
    run,
)
from unified_trainer import RunConfig
from unified_trainer.data.order import Position
from unified_trainer.jobs.data.describe import describe_data
from unified_trainer.jobs.data.opening import open_data
from unified_trainer.jobs.resolve.config import resolved
from unified_trainer_hf import tokenizer as our_tokenizer

TOKENIZER, CHAT_TOKENIZER = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQ_LEN, ROWS, BATCHES = 1024, 16, 300


def config_of(path: Path, cache: str, **data: Any) -> RunConfig:
    data = {"train": path, "tokenizer": TOKENIZER, "seq_len": SEQ_LEN, "cache_dir": cache} | data
    model = {"layers": 1, "width": 16, "heads": 2}
    return resolved(RunConfig(output_dir="unused", model=model, data=data, training={"batch_size": ROWS}))


def distinct_code(megabytes: float) -> str:
    """Return so much of the installed Python files, without any line that has come before."""
    roots = (Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib"))
    lines: dict[str, None] = {}
    size = 0
    for path in (path for root in roots for path in sorted(root.rglob("*.py"))):
        for line in path.read_text(encoding="utf-8", errors="ignore").splitlines(True):
            if line not in lines and line.isascii() and line.rstrip("\n").isprintable():
                lines[line], size = None, size + len(line)
        if size >= megabytes * 1e6:
            return "".join(lines)
    sys.exit(f"The installed code has only {size / 1e6:.0f} MB of distinct lines. Ask for fewer megabytes.")


def write_data(content: str, folder: Path, megabytes: float) -> dict[str, Path]:
    """Write the start of a text as one file, and with each line that is not blank as a record."""
    content = content[: int(megabytes * 1e6)]
    records = "".join(json.dumps({"text": line}) + "\n" for line in content.splitlines(True) if line.strip())
    paths = {"One text file": folder / "data.txt", "JSONL": folder / "data.jsonl"}
    for path, text in zip(paths.values(), (content, records), strict=True):
        path.write_text(text, encoding="utf-8")
    return paths


def ours_first(path: Path) -> float:
    """Return the first pass's million tokens a second, with a tokenizer that has seen no word yet."""
    our_tokenizer._load_cached.cache_clear()
    with tempfile.TemporaryDirectory() as cache:
        config, start = config_of(path, cache), time.perf_counter()
        return open_data(config).feed.windows.counts.tokens / (time.perf_counter() - start) / 1e6


def mapped(path: Path, cache: str, tokenizer: Any, processes: int | None) -> Any:
    """The recipe of Transformers' `run_clm.py`, without the attention masks that nothing needs."""
    import datasets

    def grouped(batch: dict[str, list[list[int]]]) -> dict[str, list[list[int]]]:
        ids = list(itertools.chain.from_iterable(batch["input_ids"]))
        return {"input_ids": [ids[at : at + SEQ_LEN] for at in range(0, len(ids) - SEQ_LEN + 1, SEQ_LEN)]}

    def tokenized(batch: dict[str, list[str]]) -> Any:
        return tokenizer(batch["text"], return_attention_mask=False, verbose=False)

    read = datasets.Dataset.from_text if path.suffix == ".txt" else datasets.Dataset.from_json
    rows = read(str(path), cache_dir=cache).map(
        tokenized, batched=True, remove_columns="text", num_proc=processes
    )
    return rows.map(grouped, batched=True, num_proc=processes)


def read_rate(batches: Callable[[], Iterable[Any]]) -> Callable[[], float]:
    def rate() -> float:
        start, count = time.perf_counter(), sum(1 for _ in itertools.islice(batches(), BATCHES))
        return count * ROWS * SEQ_LEN / (time.perf_counter() - start) / 1e6

    return rate


def compare(path: Path, name: str, rounds: int, *, reads: bool) -> None:
    """Time the first pass, and if it `reads`, batches from the store too."""
    import datasets
    from torch.utils.data import DataLoader
    from transformers import AutoTokenizer, default_data_collator

    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)

    def theirs_first(processes: int | None) -> float:
        with tempfile.TemporaryDirectory() as cache:
            start = time.perf_counter()
            return (
                len(mapped(path, cache, tokenizer, processes)) * SEQ_LEN / (time.perf_counter() - start) / 1e6
            )

    first = {
        "`datasets.map`": lambda: theirs_first(None),
        "`datasets.map`, 2 processes": lambda: theirs_first(2),
    }
    show(f"{name}, first pass", interleave({"ours": lambda: ours_first(path), **first}, rounds))
    if not reads:
        return
    with tempfile.TemporaryDirectory() as cache:
        feed, rows = open_data(config_of(path, cache)).feed, mapped(path, cache, tokenizer, None)
        loaders = {
            "`DataLoader`, default collator": DataLoader(rows, ROWS, True, collate_fn=default_data_collator),
            '`DataLoader`, `with_format("torch")`': DataLoader(rows.with_format("torch"), ROWS, True),
        }
        feeds = {"stored": feed}
        if feed.windows.isolated:  # The peer's rows know nothing of documents.
            feeds = {
                "stored": open_data(config_of(path, cache, isolate_documents=False)).feed,
                "stored, isolated": feed,
            }
        for work, stored in feeds.items():
            readers = {"ours": partial(stored.step_batches, Position())} | {
                peer: loader.__iter__ for peer, loader in loaders.items()
            }
            show(
                f"{name}, {work}",
                interleave({peer: read_rate(read) for peer, read in readers.items()}, 3 * rounds),
            )


def show(work: str, rates: dict[str, list[float]]) -> None:
    ours = rates.pop("ours")
    for peer, theirs in rates.items():
        print_row(
            work,
            f"{statistics.median(ours):.2f}",
            peer,
            f"{statistics.median(theirs):.2f}",
            ratio(ours, theirs),
        )


def scale(path: Path) -> list[str]:
    """In a process of its own.

    Private memory leaves out mapped files, and what loading the tokenizer took.
    """

    def private() -> int:
        return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) // 1024

    def watch() -> None:
        while not done.wait(0.02):
            seen.append(private())

    with tempfile.TemporaryDirectory() as cache:
        config, done = config_of(path, cache), threading.Event()
        seen, start = [private()], time.perf_counter()
        threading.Thread(target=watch).start()
        tokens = open_data(config).feed.windows.counts.tokens
        seconds = time.perf_counter() - start
        done.set()

        def resume(step: int) -> float:
            start, feed = time.perf_counter(), open_data(config).feed
            next(feed.step_batches(feed.after(Position(), step)))
            return time.perf_counter() - start

        resumes = interleave({"early": lambda: resume(10), "late": lambda: resume(10**6)}, 5).values()
        return [
            f"{seconds / tokens * 1e6:.2f}",
            str(max(seen) - seen[0]),
            *(f"{statistics.median(times):.2f}" for times in resumes),
        ]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--pairs", type=Path, help="JSONL with `question` and `answer`")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--compare-megabytes", type=float, default=20, help="the most of the text to compare on"
    )
    parser.add_argument("--megabytes", type=float, nargs="*", default=[10, 100])
    parser.add_argument("--scale", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.scale:
        print(json.dumps(scale(options.text)))
        return
    print_heading("datasets", "transformers", "tokenizers")
    with tempfile.TemporaryDirectory() as folder:
        print_table("Work", "Million tokens/s", "Peer", "Its rate", "Ratio")
        if options.rounds:
            prose, size = options.text.read_text(encoding="utf-8"), options.compare_megabytes
            for name, path in write_data(prose, Path(folder), size).items():
                compare(path, name, options.rounds, reads=True)
            for name, path in write_data(distinct_code(size), Path(folder), size).items():
                compare(path, f"{name} of code", options.rounds, reads=False)
        print_table("Code", "MB", "µs a token", "Private MB", "Resume at step 10, s", "At step 1,000,000, s")
        for megabytes in options.megabytes:
            for name, path in write_data(distinct_code(megabytes), Path(folder), megabytes).items():
                output, _ = run(__file__, path, "--scale")
                print_row(name, f"{megabytes:g}", *json.loads(output))
                path.unlink()
        if options.pairs:
            print_table("Tokenizer", "Rows of 512", "Padding")
            for tokenizer in (CHAT_TOKENIZER, TOKENIZER):
                pairs = {
                    "prompt_field": "question",
                    "response_field": "answer",
                    "seq_len": 512,
                    "tokenizer": tokenizer,
                }
                facts = describe_data(config_of(options.pairs, folder, **pairs), progress=False).facts
                print_row(tokenizer, facts["rows"], f"{facts['padding']:.1%}")


if __name__ == "__main__":
    main()

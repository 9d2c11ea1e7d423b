"""Greedy decoding in fp32 beside Transformers and mlx-lm, and the memory of `generate --input`.

    python benchmarks/generation.py gsm8k.jsonl

A contender is a process that decodes the same prompts twice. The second pass is timed, prompts included, and
what the first took longer counts as compilation.
"""

import argparse
import json
import random
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

from report import HERE, interleave, parser_for, print_heading, print_row, print_table, ratio, run

PEERS = {
    "dynamic": "Transformers' `generate`, a peer",
    "static": "That, with a static cache",
    "mlx-lm": "mlx-lm's `batch_generate`, a peer",
}
CONTENDERS = ("dynamic", "static", "torch", "jax", "mlx-lm", "mlx")


class Decoded(NamedTuple):
    rate: float
    compilation: float
    peak_mib: float
    tokens: list[list[int]]


def decode(contender: str, rows: int, options: argparse.Namespace) -> Decoded:
    sizes = rows, max(rows, 2), options.tokens
    output, peak = run(HERE / "peers" / "decoding.py", contender, options.data, options.model, *sizes)
    (first, second), tokens = json.loads(output.splitlines()[-1]).values()
    return Decoded(sum(map(len, tokens)) / second, max(0, first - second), peak, tokens)


def speed(options: argparse.Namespace) -> None:
    columns = (
        "Tokens/s",
        "Ratio to the best peer above",
        "Compilation, s",
        "Peak MiB",
        "Samples as the peer's",
    )
    print_table("Rows", "Decoder", *columns)
    for rows in options.rows:
        contenders = {name: partial(decode, name, rows, options) for name in options.contenders}
        results = interleave(contenders, options.rounds)
        for name, own in results.items():
            peers = [
                results[x] for x in (["mlx-lm"] if name == "mlx" else ["dynamic", "static"]) if x in results
            ]
            compared = same = ""
            if peers and name not in PEERS:
                best = max(peers, key=lambda peer: statistics.median(one.rate for one in peer))
                compared = ratio([one.rate for one in own], [one.rate for one in best])
                same = f"{sum(map(list.__eq__, own[0].tokens, best[0].tokens))} of {len(own[0].tokens)}"
            rate, compilation, peak = (statistics.median(one[at] for one in own) for at in range(3))
            print_row(
                rows,
                PEERS.get(name, name),
                f"{rate:,.1f}",
                compared,
                f"{compilation:.0f}",
                f"{peak:,.0f}",
                same,
            )


def memory(options: argparse.Namespace) -> None:
    """The model is tiny, so that anything which is kept for each prompt would show."""
    print_table("Backend", *(f"Peak MiB, {count:,} prompts" for count in options.prompts), "Ratio")
    questions = [json.loads(line)["question"] for line in options.data.read_text().splitlines()]
    with tempfile.TemporaryDirectory() as scratch:
        folder, choose = Path(scratch), random.Random(0)
        (config := folder / "tiny.yaml").write_text("model: {layers: 1, width: 32, heads: 2}")
        settings = f"data.train={options.data}", "data.content_field=question", "data.seq_len=256"
        run(
            "-m",
            "unified_trainer",
            "train",
            config,
            f"output_dir={folder}/run",
            *settings,
            "training.max_steps=2",
        )
        for count in options.prompts:
            prompts = (choose.choice(questions)[: choose.randint(10, 200)] for _ in range(count))
            (folder / f"{count}.jsonl").write_text("".join(json.dumps({"prompt": x}) + "\n" for x in prompts))
        for backend in (name for name in options.contenders if name not in PEERS):
            command = (
                "-m",
                "unified_trainer",
                "generate",
                folder / "run",
                f"--backend={backend}",
                "--max-tokens=8",
            )
            peaks = [
                run(
                    *command, f"--input={folder}/{count}.jsonl", f"--output={folder}/{backend}-{count}.jsonl"
                )[1]
                for count in options.prompts
            ]
            print_row(backend, *(f"{peak:,.0f}" for peak in peaks), f"{peaks[-1] / peaks[0]:.2f}")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("data", type=Path, help="JSON lines with `question`, such as GSM8K's")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", choices=("speed", "memory"), help="print one table")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--prompts", nargs="+", type=int, default=[1000, 10000], help="for the memory")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print_heading("torch", "transformers", "jax", "mlx", "mlx-lm")
    if options.only != "memory":
        speed(options)
    if options.only != "speed":
        memory(options)


if __name__ == "__main__":
    main()

"""QLoRA's trained tokens per second and peak memory, beside TRL with bitsandbytes and beside our own LoRA.

    python benchmarks/qlora.py gsm8k.jsonl

The work and its timing are those of `finetune.py`. The first table has one NF4 base for all, which
bitsandbytes writes. The second has the dense base, and `model.quantization`.
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

from finetune import PEERS, compare, first_examples, ours, timed_settings
from report import HERE, interleave, parser_for, print_heading, print_row, print_table, ratio, run

BACKENDS = ("torch", "lightning", "jax", "mlx")


def beside_trl(data: Path, options: argparse.Namespace) -> None:
    run(HERE / "peers" / "save_nf4.py", data, base := data.with_name("nf4"))
    print_table("On an NF4 base", "Tokens/s", "Ratio to the peer", "Peak MiB", "Ratio to the peer")
    compare("torch", data, options.setups, options.rounds, [f"model.pretrained={base}"], base)


def beside_lora(data: Path, options: argparse.Namespace) -> None:
    print_table("Backend", "LoRA, tokens/s", "QLoRA, tokens/s", "Ratio", "LoRA, peak MiB", "QLoRA, peak MiB")
    _, settings = timed_settings(data, [])
    for backend in options.backends:
        kinds = {"LoRA": settings, "QLoRA": [*settings, "model.quantization.bits=4"]}
        contenders = {kind: partial(ours, backend, data, own) for kind, own in kinds.items()}
        results = interleave(contenders, options.rounds).values()
        rates, peaks = ([[one[at] for one in own] for own in results] for at in (0, 1))
        medians = [f"{statistics.median(values):,.0f}" for values in (*rates, *peaks)]
        print_row(backend, *medians[:2], ratio(rates[1], rates[0]), *medians[2:])


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("data", type=Path, help="JSON lines with `question` and `answer`, such as GSM8K's")
    parser.add_argument("--only", choices=("trl", "lora"), help="print one table")
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument("--setups", nargs="+", choices=PEERS["torch"][1], help="TRL's; by default, all")
    parser.add_argument("--examples", type=int, default=12, help="a multiple of 4")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print_heading("torch", "transformers", "trl", "peft", "bitsandbytes", "mlx", "jax")
    with tempfile.TemporaryDirectory() as folder:
        data = first_examples(options.data, options.examples, Path(folder))
        if options.only != "lora":
            beside_trl(data, options)
        if options.only != "trl":
            beside_lora(data, options)


if __name__ == "__main__":
    main()

"""Muon beside AdamW on `examples/llama.yaml`: each at several rates, and Muon with fewer steps.

    python benchmarks/muon.py tinyshakespeare.txt

Each run has a whole schedule of its own length. Its seconds leave out the start, evaluation and saving.
"""

import argparse
from pathlib import Path

from report import HERE, parser_for, print_heading, print_row, print_table, train

TOKENS_IN_A_STEP = 16 * 128


def measure(optimizer: str, rate: float, steps: int, options: argparse.Namespace) -> tuple[float, float]:
    """The final validation loss, and the seconds."""
    settings = {
        "backend": options.backend,
        "data.train": options.text,
        "optimizer.name": optimizer,
        "optimizer.learning_rate": rate,
        "training.max_steps": steps,
        "training.log_interval": steps,
        "evaluation.eval_steps": steps,
    }
    rows, _ = train(
        HERE.parent / "examples" / "llama.yaml", *(f"{key}={value}" for key, value in settings.items())
    )
    trained, evaluated = rows[-2:]
    return evaluated["eval_loss"], steps * TOKENS_IN_A_STEP / trained["tokens_per_second"]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--backend", default="torch")
    parser.add_argument("--adamw-rates", nargs="*", type=float, default=[7e-4, 1e-3, 1.5e-3, 2e-3, 3e-3])
    parser.add_argument("--muon-rates", nargs="*", type=float, default=[3e-3, 6e-3])
    parser.add_argument("--adamw-steps", type=int, default=300)
    parser.add_argument("--muon-steps", type=int, default=200)
    options = parser.parse_args()
    print_heading("torch" if options.backend == "lightning" else options.backend)
    print_table("Optimizer", "Rate", "Steps", "Validation loss", "Seconds")
    for optimizer, rates, steps in (
        ("adamw", options.adamw_rates, options.adamw_steps),
        ("muon", options.muon_rates, options.muon_steps),
    ):
        for rate in rates:
            loss, seconds = measure(optimizer, rate, steps, options)
            print_row(optimizer, rate, steps, f"{loss:.4f}", f"{seconds:.0f}")


if __name__ == "__main__":
    main()

"""How far the backends differ: by `parity`, and over a run that passes from one to the next.

    python benchmarks/agreement.py examples/llama.yaml tinyshakespeare.txt --parity

The legs of that run are equally long. It is set beside an unbroken run on torch.
"""

import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from report import parser_for, print_heading, print_row, print_table, read_metrics, run, train
from unified_trainer import load_config
from unified_trainer.jobs.parity import compare_backends

BACKENDS = {"torch": "torch", "lightning": "Lightning", "jax": "JAX", "mlx": "MLX"}
Rows = list[dict[str, Any]]


def parity(config: Path, data: str) -> None:
    sizes = defaultdict(list)
    for one in compare_backends(load_config(config, data), list(BACKENDS), steps=30):
        if one.difference.too_large:
            sys.exit(f"The backends differ: {one}")
        sizes[one.phase].append(f"{one.difference.size:.0e}" if one.difference.size else "0")
    print_table("Largest difference from torch", *list(BACKENDS.values())[1:])
    for phase, own in sizes.items():
        print_row(phase, *own)


def relay(config: Path, data: str, legs: list[str]) -> Rows:
    steps = load_config(config, data).training.max_steps
    with tempfile.TemporaryDirectory() as folder:
        for done, backend in enumerate(legs, 1):
            settings = (
                data,
                f"output_dir={folder}",
                f"backend={backend}",
                f"--stop-at={steps * done // len(legs)}",
            )
            run("-m", "unified_trainer", "train", config, *settings)
        return read_metrics(Path(folder))


def compare(relayed: Rows, unbroken: Rows) -> None:
    pairs = list(zip(relayed, unbroken, strict=True))
    on = {row["step"]: BACKENDS[row["backend"]] for row in relayed if "loss" in row}
    print_table("Step", "On", "Held-out loss", "That of an unbroken run")
    for ours, whole in pairs:
        if "eval_loss" in ours:
            losses = (f"{row['eval_loss']:.4f}" for row in (ours, whole))
            print_row(ours["step"], on.get(ours["step"], ""), *losses)
    largest = max(abs(ours["loss"] - whole["loss"]) for ours, whole in pairs if "loss" in ours)
    print(f"\nThe logged training losses differ by at most {largest:.1e}.")


def draw(relayed: Rows, unbroken: Rows, path: Path) -> None:
    def curve(rows: Rows, backend: str) -> tuple[list[float], ...]:
        own = [row for row in rows if "loss" in row and row["backend"] == backend]
        return [row["step"] for row in own], [row["loss"] for row in own]

    figure = Figure((8, 2.8), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="training loss")
    axes.spines[["top", "right"]].set_visible(False)
    axes.plot(*curve(unbroken, "torch"), color="0.6", linewidth=1.2, label="unbroken, on torch")
    for backend in dict.fromkeys(row["backend"] for row in relayed if "loss" in row):
        axes.plot(*curve(relayed, backend), "o", markersize=5, label=BACKENDS[backend])
    axes.legend(frameon=False, ncols=5)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("config", type=Path, help="with `training.max_steps`")
    parser.add_argument("data", type=Path)
    parser.add_argument("--legs", nargs="+", choices=BACKENDS, default=list(BACKENDS)[::-1])
    parser.add_argument("--parity", action="store_true", help="first compare 30 steps on all four backends")
    parser.add_argument("--picture", type=Path, help="an SVG file to draw both runs into")
    options = parser.parse_args()
    data = f"data.train={options.data}"
    print_heading(*BACKENDS)
    if options.parity:
        parity(options.config, data)
    runs = relay(options.config, data, options.legs), train(options.config, data, "backend=torch").rows
    compare(*runs)
    if options.picture:
        draw(*runs, options.picture)


if __name__ == "__main__":
    main()

"""The whole command of `examples/penguins.yaml` beside a plain script, and its growth with the rows.

    python benchmarks/experiment.py penguins.csv

The large tables are made up: numbers with gaps, a category, a date and a text, in groups of 20 rows. There
the work for a row is held fixed: 3 epochs in batches of 512, and 10 trees of depth 8, on one fold.
"""

import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from report import HERE, interleave, parser_for, print_heading, print_row, print_table, ratio, run

CONFIG = HERE.parent / "examples" / "penguins.yaml"
LARGE = (
    *("data.groups=nest", "data.fold_index=0", "models.mlp.max_epochs=3", "models.mlp.batch_size=512"),
    "models.random_forest={n_estimators: 10, max_depth: 8}",
)


def timed(*command: object) -> tuple[float, float]:
    """Seconds and peak MiB. The command's `{}` is a new folder."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        _, peak = run(*(str(part).replace("{}", folder) for part in command))
        return time.perf_counter() - start, peak


def ours(table: Path, *overrides: str) -> tuple[float, float]:
    return timed(
        "-m", "unified_trainer", "experiment", CONFIG, f"data.path={table}", "output_dir={}", *overrides
    )


def write_table(path: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    kind = random.integers(3, size=rows)
    table = pd.DataFrame((random.normal(size=(rows, 6)) + kind[:, None] / 2).round(4)).add_prefix("x")
    table = table.mask(random.random(table.shape) < 0.02)
    words = random.choice([f"word{at}" for at in range(60)], (rows, 4))
    table.assign(
        species=np.array(["a", "b", "c"])[kind],
        nest=np.arange(rows) // 20,
        island=random.choice(list("ABCDEFGH"), rows),
        day=np.datetime64("2020-01-01") + random.integers(2000, size=rows),
        note=list(map(" ".join, words)),
    ).to_csv(path, index=False)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("table", type=Path, help="with the column `species`, of three or more classes")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", type=int, nargs="*", default=[1000, 50_000, 500_000])
    options = parser.parse_args()
    print_heading("torch", "lightning", "scikit-learn", "skops")
    peer = partial(timed, HERE / "peers" / "plain_experiment.py", options.table, "{}")
    results = interleave({"ours": partial(ours, options.table), "plain script": peer}, options.rounds)
    seconds = {name: [one[0] for one in own] for name, own in results.items()}
    print_table("Program", "Seconds", "Ratio", "Peak MiB")
    for name, own in results.items() if options.rounds else ():
        share = ratio(*seconds.values()) if name == "ours" else ""
        print_row(
            name, f"{statistics.median(seconds[name]):.1f}", share, f"{max(one[1] for one in own):,.0f}"
        )
    print_table("Rows", "Seconds", "Peak MiB")
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            write_table(table := Path(folder, "table.csv"), rows)
            print_row(*(f"{one:,.0f}" for one in (rows, *ours(table, *LARGE))))


if __name__ == "__main__":
    main()

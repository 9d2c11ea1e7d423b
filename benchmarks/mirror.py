"""The cost of a save with a mirror, with few and with many kept checkpoints.

    python benchmarks/mirror.py

A tiny model saves at every step. Once a run has as many checkpoints as it keeps, each round continues it for
some more saves, and counts all its time: the start, the steps, pruning, and the wait for the last upload.
It needs the s3 extra, and SeaweedFS's `weed`.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics

import fsspec

from object_store import BUCKET, ObjectStore
from report import HERE, interleave, parser_for, print_heading, print_row, print_table, ratio
from unified_trainer import load_config, train

TINY = (
    "backend=torch",
    "model={layers: 1, width: 16, heads: 2}",
    "data={seq_len: 16, validation_fraction: null}",
    "training={max_steps: 1000000, batch_size: 2}",
    "checkpoint.save_steps=1",
)


def filled_run(folder: Path, text: Path, mirror: str, kept: int, saves: int) -> Callable[[], float]:
    """Train until the run keeps so many checkpoints. Return a function that times a round, in ms a save."""
    places = f"output_dir={folder}", f"data.train={text}", f"checkpoint.mirror={mirror}"
    limit = f"checkpoint.save_total_limit={kept}"
    config = load_config(HERE.parent / "examples" / "llama.yaml", *TINY, *places, limit)
    step = train(config, stop_at=kept, progress=False).step

    def timed_round() -> float:
        nonlocal step
        start = time.perf_counter()
        step = train(config, stop_at=step + saves, progress=False).step
        return 1000 * (time.perf_counter() - start) / saves

    return timed_round


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--kept", type=int, nargs=2, default=[50, 500], metavar=("FEW", "MANY"))
    parser.add_argument("--saves", type=int, default=50, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # The other core is for the mirror and its server.
    print_heading("torch", "fsspec", "s3fs")
    print_table("Mirror", *(f"{kept} kept, ms a save" for kept in options.kept), "Ratio")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (text := scratch / "text.txt").write_text("\n".join(topics.values()), encoding="utf-8")
        store = ObjectStore(scratch)
        stack.callback(store.kill)
        store.start()
        fsspec.config.conf["s3"] = store.options
        for name, root in {"A folder": scratch / "mirrors", "S3 on loopback": f"s3://{BUCKET}"}.items():
            runs = {
                str(kept): filled_run(scratch / f"{name}-{kept}", text, f"{root}/{kept}", kept, options.saves)
                for kept in options.kept
            }
            few, many = interleave(runs, options.rounds).values()
            print_row(name, *(f"{statistics.median(one):.1f}" for one in (few, many)), ratio(many, few))


if __name__ == "__main__":
    main()

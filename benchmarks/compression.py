"""The compressor's bytes per second beside the `rwkv` package, and what its segments cost in size.

    python benchmarks/compression.py runs/rwkv7 held-out.txt

The package only steps through the model, one byte at a time in fp32, and codes nothing. Loading is left out
on both sides. `--random LAYERS WIDTH` also times models of other sizes, with random weights.
"""

import contextlib
import io
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from report import interleave, parser_for, print_heading, print_row, print_table, ratio
from unified_trainer.jobs.compress import SEGMENT_BYTES
from unified_trainer.model_io.loading import open_model
from unified_trainer.model_io.rwkv_file import write_rwkv_file
from unified_trainer.models import RWKV7Config
from unified_trainer.utils.allocator import tune_malloc
from unified_trainer_torch.rwkv.compressor.coder import Coder

PEER_BYTES = 500
Weights = dict[str, np.ndarray]


def per_second(size: int, work: Callable[[], object]) -> Callable[[], float]:
    def measure() -> float:
        start = time.perf_counter()
        work()
        return size / (time.perf_counter() - start)

    return measure


def stepping(config: RWKV7Config, weights: Weights, data: bytes) -> Callable[[], None]:
    os.environ["RWKV_V7_ON"] = "1"
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        from rwkv.model import RWKV

        write_rwkv_file(Path(folder, "model.pth"), ".pth", config, weights)
        model = RWKV(f"{folder}/model", "cpu fp32")

    def step_through() -> None:
        state = None
        for byte in data:
            _, state = model.forward([byte], state)

    step_through()  # TorchScript optimises during its first calls.
    return step_through


def speed(config: RWKV7Config, weights: Weights, data: bytes, rounds: int) -> None:
    coder, archive = Coder(config, weights), io.BytesIO()

    def compress() -> None:
        archive.seek(0)
        coder.compress(io.BytesIO(data), archive)

    contenders = {
        "peer": per_second(len(data[:PEER_BYTES]), stepping(config, weights, data[:PEER_BYTES])),
        "compress": per_second(len(data), compress),
        "decompress": per_second(
            len(data), lambda: coder.decompress(io.BytesIO(archive.getvalue()), io.BytesIO())
        ),
    }
    rates = interleave(contenders, rounds)
    ratios = (ratio(rates[name], rates["peer"]) for name in ("compress", "decompress"))
    medians = (f"{statistics.median(own):,.0f}" for own in rates.values())
    print_row(f"{config.layers} x {config.width}", *medians, *ratios)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("model", type=Path, help="an RWKV-7 byte model")
    parser.add_argument("file", type=Path, help="about 100 kB that the model has not seen")
    parser.add_argument(
        "--random", nargs=2, type=int, action="append", default=[], metavar=("LAYERS", "WIDTH")
    )
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    tune_malloc()
    saved, data = open_model(options.model), options.file.read_bytes()
    weights = dict(saved.weights())
    print_heading("torch", "rwkv", "constriction")
    print_table("Model", "rwkv, bytes/s", "compress", "decompress", "Ratio, compress", "Ratio, decompress")
    speed(saved.config, weights, data, options.rounds)
    for layers, width in options.random:
        config, random = RWKV7Config(layers=layers, width=width), np.random.default_rng(0)
        drawn = {p.name: random.normal(p.mean, 0.05, p.shape).astype(np.float32) for p in config.parameters()}
        speed(config, drawn, data, options.rounds)
    print_table("Segment bytes", "Bits per byte")
    coder = Coder(saved.config, weights)
    for segment_bytes in (256, SEGMENT_BYTES, 1 << 20):
        tally = coder.compress(io.BytesIO(data), io.BytesIO(), segment_bytes=segment_bytes)
        print_row(f"{min(segment_bytes, len(data)):,}", f"{8 * tally.archive_bytes / len(data):.3f}")


if __name__ == "__main__":
    main()

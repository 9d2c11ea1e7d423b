"""What a second process gains, and what sharding saves. For Linux. Each process has one core to itself.

    python benchmarks/devices.py

Speed is that of examples/llama.yaml, with the same global batch on one process and on two. Memory is the
higher peak of two processes that build a Llama of 100 million parameters, take three steps and save it.
"""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

from report import HERE, interleave, parser_for, print_heading, print_row, print_table, ratio, read_metrics

LARGE = ("model={layers: 14, width: 768, heads: 12}", "training.batch_size=2", "training.max_steps=3")


def launch(count: int, *settings: str) -> tuple[float, float]:
    """Tokens a second after the first steps, and the highest peak of resident memory in MiB."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w") as log:
        (text := Path(scratch, "text.txt")).write_text("\n".join(topics.values()), encoding="utf-8")
        command = [
            sys.executable,
            "-m",
            "unified_trainer",
            "train",
            str(HERE.parent / "examples" / "llama.yaml"),
        ]
        command += [f"data.train={text}", f"output_dir={scratch}/run", "data.validation_fraction=null"]
        processes = [
            subprocess.Popen(
                [*command, f"parallel.devices={count}", *settings],
                env=os.environ | shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
                stdout=log,
                stderr=log,
                preexec_fn=partial(os.sched_setaffinity, 0, [core]),
            )
            for rank, core in enumerate(sorted(os.sched_getaffinity(0))[:count])
        ]
        ends = [os.wait4(process.pid, 0) for process in processes]
        if any(status for _, status, _ in ends):
            sys.exit(Path(log.name).read_text())
        rates = [row["tokens_per_second"] for row in read_metrics(Path(scratch, "run"))]
    return statistics.median(rates[1:] or rates), max(usage.ru_maxrss for *_, usage in ends) / 1024


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--backends", nargs="+", default=["torch", "jax"])
    parser.add_argument("--only", choices=["speed", "memory"])
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print_heading(*options.backends)
    if options.only != "memory":
        print_table("Backend", "One process, tokens/s", "Two", "Ratio")
        settings = f"training={{max_steps: 24, log_interval: 4, batch_size: {options.batch}}}"
        for backend in options.backends:
            ways = {str(count): partial(launch, count, f"backend={backend}", settings) for count in (1, 2)}
            one, two = ([rate for rate, _ in runs] for runs in interleave(ways, options.rounds).values())
            print_row(backend, *(f"{statistics.median(rates):,.0f}" for rates in (one, two)), ratio(two, one))
    if options.only != "speed":
        print_table("Backend", "`data`, MiB", "`fsdp`, MiB", "Ratio")
        for backend in options.backends:
            data, fsdp = (
                launch(2, f"backend={backend}", *LARGE, f"parallel.strategy={way}")[1]
                for way in ("data", "fsdp")
            )
            print_row(backend, f"{data:,.0f}", f"{fsdp:,.0f}", f"{fsdp / data:.2f}")


if __name__ == "__main__":
    main()

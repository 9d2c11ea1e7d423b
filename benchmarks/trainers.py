"""The three trainers on a small MLP, where overhead shows most, and how long a save holds training up.

Usage: python benchmarks/trainers.py [--rounds N] [--only jax,mlx,torch,saves]. It needs keras and lightning.
"""

import json
import statistics

from report import HERE, parser_for, print_heading, print_row, print_table, ratio, run


def measure(name: str, rounds: int) -> dict[str, list[float]]:
    """Each framework has a process of its own, in which its contenders take turns."""
    output, _ = run(HERE / "peers" / f"trainer_{name}.py", rounds)
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", default="jax,mlx,torch,saves")
    arguments = parser.parse_args()
    chosen = arguments.only.split(",")
    print_heading("jax", "keras", "mlx", "torch", "lightning", "orbax-checkpoint")
    print_table("Framework", "Peer", "Our steps/s", "Its steps/s", "Ours over its")
    for name in (name for name in chosen if name != "saves"):
        rates = measure(name, arguments.rounds)
        for peer in (peer for peer in rates if not peer.startswith("ours")):
            ours = rates.get(f"ours beside {peer}", rates["ours"])
            medians = (f"{statistics.median(one):,.0f}" for one in (ours, rates[peer]))
            print_row(name, peer, *medians, ratio(ours, rates[peer]))
    if "saves" in chosen:
        print_table("Format", "Blocking, s", "Background, s", "Background over blocking")
        seconds = measure("saves", min(arguments.rounds, 5))
        for storage in ("orbax", "safetensors"):
            blocking, background = (seconds[f"{storage} {way}"] for way in ("blocking", "background"))
            print_row(
                storage,
                *(f"{statistics.median(one):.2f}" for one in (blocking, background)),
                ratio(background, blocking),
            )


if __name__ == "__main__":
    main()

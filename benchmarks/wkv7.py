"""Checks every path of the WKV7 operator on this device, then times each, forward and backward, beside peers.

    python benchmarks/wkv7.py

On a GPU the peers are a kernel of the official design and fla-core's Triton kernel, in bf16 at B 8, T 4096,
C 4096. On a CPU the peer is fla-core's chunked torch, in fp32 at B 8, T 128, C 256. A peer that is not
installed is left out. It exits 1 if a path that could be built is wrong.
"""

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from report import HERE, interleave, parser_for, print_heading, print_row, print_table, ratio
from unified_trainer.kernels.compilers import HEAD_SIZES
from unified_trainer.kernels.trial import FAILED
from unified_trainer.kernels.wkv7 import TOLERANCES
from unified_trainer.utils.allocator import tune_malloc
from unified_trainer_torch.device import DTYPES, best_device, true_fp32
from unified_trainer_torch.kernels import wkv7_operator, wkv7_paths
from unified_trainer_torch.kernels.native import cuda_kernels, type_name

Operator = Callable[..., Tensor]


def ours(path: str, *inputs: Tensor) -> Tensor:
    rows, _, heads, size = inputs[0].shape
    return wkv7_paths.run_path(
        path, inputs, inputs[0].new_zeros(rows, heads, size, size, dtype=torch.float32), None
    )[0]


def check_paths(device: torch.device) -> bool:
    print_table("Path", "Type", *(f"Error at head size {size}" for size in HEAD_SIZES))
    right = True
    for name, dtype in DTYPES.items():
        for path in (*wkv7_operator.kernel_paths(device, dtype), "chunked"):
            cells = []
            for size in HEAD_SIZES:
                reason = wkv7_operator.why_unavailable(path, device, dtype, size)
                error = 0.0 if reason else wkv7_paths.reference_error(path, device, dtype, size, tokens=200)
                right &= error <= TOLERANCES[type_name(dtype)] and FAILED not in (reason or "")
                cells.append(reason or f"{error:.0e}")
            print_row(path, name, *cells)
    return right


def peers(device: torch.device, dtype: torch.dtype, size: int) -> dict[str, Operator]:
    found: dict[str, Operator] = {}
    if device.type == "cuda":
        source = HERE / "peers" / "official_design.cu"
        wkv7_paths.KERNELS["official"] = lambda r: cuda_kernels(size, dtype, device, source)
        found["official design"] = partial(ours, "official")
    if find_spec("fla"):
        found["fla-core"] = fla_on_a_gpu if device.type == "cuda" else fla_on_a_cpu
    return found


def fla_on_a_gpu(r: Tensor, w: Tensor, *rest: Tensor) -> Tensor:
    from fla.ops.rwkv7 import chunk_rwkv7

    # The model's bound on the decay lets it take long chunks, on tensor cores.
    return chunk_rwkv7(r, -w.exp(), *rest, safe_gate=True, chunk_size=64)[0]


def fla_on_a_cpu(*inputs: Tensor) -> Tensor:
    from peers.fla_chunks import fla_chunked

    return fla_chunked(*inputs)


def forward_and_backward(operator: Operator, inputs: Sequence[Tensor]) -> list[Tensor]:
    y = operator(*inputs)
    return [y, *torch.autograd.grad(y, inputs, inputs[0].detach().to(y.dtype))]


def worst_error(operator: Operator, inputs: Sequence[Tensor]) -> float:
    short = [x[:1, :128].detach().clone().requires_grad_() for x in inputs]
    expected = forward_and_backward(partial(ours, "reference"), short)
    pairs = zip(forward_and_backward(operator, short), expected, strict=True)
    return max(((x.float() - y).abs().max() / y.abs().max()).item() for x, y in pairs)


def milliseconds(operator: Operator, inputs: Sequence[Tensor], repeats: int = 3) -> float:
    wait = torch.accelerator.synchronize if inputs[0].device.type != "cpu" else lambda: None
    forward_and_backward(operator, inputs)
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        forward_and_backward(operator, inputs)
    wait()
    return (time.perf_counter() - start) * 1000 / repeats


def time_paths(device: torch.device, dtype: torch.dtype, shape: Sequence[int], rounds: int) -> bool:
    inputs = wkv7_paths.random_inputs(shape, dtype, device)
    names = [*wkv7_operator.kernel_paths(device, dtype), "chunked", *["reference"] * (device.type == "cpu")]
    operators = {
        name: partial(ours, name)
        for name in names
        if not wkv7_operator.why_unavailable(name, device, dtype, shape[-1])
    }
    own, errors = list(operators), {}
    for name, operator in (operators | peers(device, dtype, shape[-1])).items():
        try:
            forward_and_backward(operator, inputs)  # fla-core tunes its kernels for the first shape it gets.
            errors[name], operators[name] = worst_error(operator, inputs), operator
        except Exception as failure:  # A peer may not build, and the chunked form may not fit.
            operators.pop(name, None)
            print(f"Leaving out {name}: {type(failure).__name__}: {str(failure)[:200]}")
    times = interleave({name: partial(milliseconds, run, inputs) for name, run in operators.items()}, rounds)
    peer = list(times)[-1]
    print_table(f"{dtype} at {' x '.join(map(str, shape))}", "ms", f"Times as fast as {peer}", "Error")
    for name, measured in times.items():
        print_row(
            name, f"{statistics.median(measured):.1f}", ratio(times[peer], measured), f"{errors[name]:.0e}"
        )
    return all(
        name in times and errors[name] <= TOLERANCES[type_name(dtype)] for name in own if name != "chunked"
    )


def main() -> None:
    device = best_device()
    on_gpu = device.type == "cuda"
    parser = parser_for(__doc__)
    shape = (8, 4096, 64, 64) if on_gpu else (8, 128, 4, 64)
    parser.add_argument("--shape", nargs=4, type=int, default=shape, metavar=("B", "T", "H", "N"))
    parser.add_argument("--precision", choices=DTYPES, default="bf16" if on_gpu else "fp32")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    tune_malloc()
    print_heading("torch", *["fla-core"] * bool(find_spec("fla")))
    if on_gpu:
        print(f"On {torch.cuda.get_device_name(device)}.")
    with true_fp32():
        right = check_paths(device)
        right &= time_paths(device, DTYPES[options.precision], options.shape, options.rounds)
    sys.exit(0 if right else "A path is wrong or does not run: see above.")


if __name__ == "__main__":
    main()

"""The process that tries cases on one backend. It reports in a file, with a line of JSON for each case."""

import faulthandler
import gc
import json
import logging
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from unified_trainer.checkpoint.folder import save_tensors
from unified_trainer.engine.device import DeviceInfo
from unified_trainer.engine.protocol import Array
from unified_trainer.jobs.self_check import training
from unified_trainer.jobs.self_check.cases import OPERATOR_SHARE, TOLERANCES, WKV7, Case, Outcome
from unified_trainer.jobs.self_check.decoding import decode
from unified_trainer.jobs.self_check.objectives import made_comparable
from unified_trainer.jobs.self_check.supervisor import Job, reference_file
from unified_trainer.kernels import wkv7_reference
from unified_trainer.plugins.backends import Backend, BackendModule, find_backend
from unified_trainer.utils.allocator import status_bytes, tune_gc, tune_malloc
from unified_trainer.utils.console import log_to_console
from unified_trainer.utils.dtypes import PRECISIONS
from unified_trainer.utils.errors import InputError, first_line
from unified_trainer.utils.files import atomic_file


def main() -> None:
    faulthandler.enable()
    tune_malloc()
    tune_gc()
    log_to_console(logging.WARNING)
    job = Job.model_validate_json(sys.argv[1])
    backend = find_backend(job.backend)
    device = backend.load().only_cpu() if job.only_cpu else nullcontext()
    with device, job.report.open("w", buffering=1) as report:
        facts = ", ".join(f"{name}: {value}" for name, value in backend.load().describe().items())
        report.write(json.dumps([facts, None if job.only_cpu else backend.unused_accelerator()]) + "\n")
        for case in job.cases:
            outcomes = _attempt(case, backend, job)
            report.write(json.dumps(outcomes) + "\n")
            if outcomes and outcomes[-1].status == "FAILED":
                return  # After an error on a GPU, all later calls fail too.


def _attempt(case: Case, backend: Backend, job: Job) -> list[Outcome]:
    try:
        if job.is_reference:
            return _make_reference(case, backend, job.folder)
        if reason := _why_not(case, backend.load().device_info()):
            return [Outcome(str(case), "skipped", reason)]
        if case.model == WKV7:
            return list(_check_wkv7(case, backend.load()))
        return [_check_training(case, backend, job.folder)]
    except Exception as error:
        if isinstance(error, InputError) and str(error).startswith("`training.jit_compile`"):
            return [Outcome(str(case), "skipped", str(error))]
        note = f"{type(error).__name__}: {first_line(error)}"
        return [Outcome(str(case), "FAILED", note, details=traceback.format_exc())]


def _why_not(case: Case, device: DeviceInfo) -> str | None:
    if device.kind == "cpu":
        return None if case.on_cpu else "it is only for an accelerator"
    lacks = {"bf16": not device.has_bf16, "fp16": device.kind == "tpu"}
    return f"this device has no {case.precision}" if lacks.get(case.precision) else None


def _make_reference(case: Case, backend: Backend, folder: Path) -> list[Outcome]:
    config = training.config_of(case, backend.name, folder)
    with made_comparable(case):
        trained = training.run(config, stops=False)
    with atomic_file(reference_file(folder, case)) as file:
        save_tensors(file, trained.tensors | decode(config))
    return []


def _check_training(case: Case, backend: Backend, folder: Path) -> Outcome:
    if not reference_file(folder, case).exists():
        return Outcome(str(case), "skipped", "its reference has failed")
    config = training.config_of(case, backend.name, folder)
    gc.collect()
    backend.load().reset()
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # This resets the process's peak.
    peak_before = _peak_memory(backend.load())
    with made_comparable(case):
        found, tokens_per_second = training.run(config, stops=True)
    peak = _peak_memory(backend.load())
    found |= decode(config)
    expected = load_file(reference_file(folder, case))
    loss_error = float(np.abs(found[training.LOSSES] - expected.pop(training.LOSSES)).max())
    return compare(case, found, expected, loss_error)._replace(
        path=training.attention_path(config),
        tokens_per_second=tokens_per_second,
        peak_memory=peak,
        peak_is_earlier=peak == peak_before,
    )


def _peak_memory(backend: BackendModule) -> int | None:
    """Return the accelerator's peak, or else that of the whole process, which only Linux tells."""
    if (peak := backend.peak_memory()) is not None:
        return peak
    return status_bytes("VmHWM") or None


def _check_wkv7(case: Case, backend: BackendModule) -> Iterator[Outcome]:
    problem = wkv7_reference.make_problem(PRECISIONS[case.precision])
    expected = dict(zip(wkv7_reference.RESULTS, wkv7_reference.solve(problem), strict=True))
    for name, path in backend.wkv7_paths(case.precision).items():
        if isinstance(path, str):
            yield Outcome(str(case), "skipped", path, name)
        else:
            found = dict(zip(wkv7_reference.RESULTS, path(problem), strict=True))
            yield compare(case, found, expected)._replace(path=name)


def compare(
    case: Case, found: Mapping[str, Array], expected: Mapping[str, Array], loss_error: float | None = None
) -> Outcome:
    """Hold each tensor, and the losses, to the tolerances of the case's precision."""
    norms = {name: float(np.linalg.norm(tensor)) for name, tensor in expected.items()}
    # A gradient that is zero in theory is all rounding, so its own norm is no measure for it.
    floor = 1e-2 * float(np.median(list(norms.values())))
    errors = [np.linalg.norm(found[name] - expected[name]) / max(norm, floor) for name, norm in norms.items()]
    worst = int(np.argmax(errors))  # NaN counts as the largest.
    tolerance, differences = TOLERANCES[case.precision], []
    if loss_error is not None and not loss_error <= tolerance.loss:
        differences.append(training.LOSSES)
    if not errors[worst] <= tolerance.tensors * (OPERATOR_SHARE if case.model == WKV7 else 1):
        differences.append(list(norms)[worst])
    outcome = Outcome(str(case), "ok", loss_error=loss_error, tensor_error=float(errors[worst]))
    return outcome._replace(status="DIFFERENT", note=" and ".join(differences)) if differences else outcome


if __name__ == "__main__":
    main()

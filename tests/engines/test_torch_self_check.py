"""`doctor --check` tells a right result from a wrong one, an error and a crash, and goes on after each."""

from self_checks import WIDER_WINDOW, check_with_fault, rows_of

FAULTS = f"""
import os, resource, signal
from unified_trainer.jobs.self_check import training

def run(config, run=training.run, **options):
    if config.training.precision == "fp16":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.kill(os.getpid(), signal.SIGSEGV)
    if config.model.type != "smollm3":
        return run(config, **options) if config.model.lora else 1 / 0
    exec({WIDER_WINDOW!r}, {{}})
    return run(config, **options)

training.run = run
"""


def test_each_kind_of_failure_is_named_and_exits_1(tmp_path):
    done = check_with_fault(FAULTS, tmp_path, "--backend", "torch", "--case", "eager")
    assert done.returncode == 1, done.stdout + done.stderr
    rows = dict(rows_of(done.stdout))
    assert rows.pop("smollm3 fp32 full eager").startswith("DIFFERENT: the losses and the gradient of model.")
    assert rows == {
        "llama bf16 lora eager": "ok",
        "smollm3 fp16 full eager": "FAILED: the process was ended by SIGSEGV",
        "rwkv7 bf16 full eager": "FAILED: ZeroDivisionError: division by zero",
    }
    assert "Segmentation fault" in done.stdout and "Traceback" in done.stdout
    assert "\n1 ok, 1 different, 2 failed and 0 skipped" in done.stdout

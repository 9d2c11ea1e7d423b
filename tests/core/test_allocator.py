"""What tuning the collector does to a command."""

from importlib.util import find_spec

import pytest

from support import run_python


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_a_command_that_has_imported_triton_ends_without_a_report_of_leaks():
    done = run_python("-c", "from unified_trainer.utils.allocator import tune_gc; tune_gc(); import triton")
    assert done.returncode == 0 and "leaked" not in done.stderr

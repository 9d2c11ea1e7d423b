"""`benchmarks/families.py`, on a few short rows."""

import re

import pytest

from support import ROOT, shell

pytestmark = pytest.mark.slow


def test_experts_are_measured_beside_transformers_and_a_dense_model_and_qwen35_by_length(tmp_path):
    options = "--families qwen3_moe --backends torch --rounds 1 --steps 2 --rows 1 --length 32"
    tables = shell(f"python '{ROOT}/benchmarks/families.py' {options}", tmp_path, 1800)
    assert re.search(r"^\| qwen3_moe \| 48M( \| [\d,]+){2} \| \d+\.\d\d \(", tables, re.MULTILINE)
    assert re.search(r"^\| torch( \| [\d,]+){2} \| \d+\.\d\d \(", tables, re.MULTILINE)
    [growth] = re.findall(r"^\| torch(?: \| [\d,]+){3} \| (\S+) \|", tables, re.MULTILINE)
    assert 0 < float(growth) < 1.5  # A square would give 2.

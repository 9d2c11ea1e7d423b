"""The official implementation's outputs; see fixtures/README.md."""

import numpy as np
from numpy.testing import assert_allclose
from safetensors.numpy import load_file

from support import FIXTURES

WEIGHTS_FILE = FIXTURES / "rwkv7" / "rwkv7_tiny.safetensors"
EXPECTED = load_file(FIXTURES / "rwkv7" / "rwkv7_tiny_expected.safetensors")
OPERATOR = load_file(FIXTURES / "rwkv7" / "wkv7_op.safetensors")
TOKENS = EXPECTED["tokens"].astype(np.int32)
BATCH = {"input_ids": TOKENS[:, :-1].copy(), "labels": TOKENS[:, 1:].copy()}


def assert_gradients(gradients, expected):
    """Within 1e-4 of each tensor's largest magnitude."""
    names = [name.removeprefix("grad.") for name in expected if name.startswith("grad.")]
    assert len(names) >= 7
    for name in names:
        wanted = expected[f"grad.{name}"]
        assert_allclose(gradients[name], wanted, rtol=0, atol=1e-4 * np.abs(wanted).max(), err_msg=name)

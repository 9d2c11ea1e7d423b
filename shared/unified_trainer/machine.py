"""The one switch for machine-specific matrix products."""

import os

FAST_MATMUL_SWITCH = "UNIFIED_TRAINER_FAST_MATMUL"


def fast_matmul_allowed() -> bool:
    """Whether a backend may replace its framework's CPU matrix product with a faster one."""
    return os.environ.get(FAST_MATMUL_SWITCH, "1").lower() not in ("0", "false", "no", "off")

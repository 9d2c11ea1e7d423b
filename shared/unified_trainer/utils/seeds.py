"""Every random number of a run follows from its seed and a few labels, so no generator state is stored."""

import hashlib


def derive_seed(seed: int, *labels: str | int) -> int:
    """Return an unsigned 64-bit seed for one purpose. Stored runs depend on this never changing."""
    text = "/".join(map(str, (seed, *labels)))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")

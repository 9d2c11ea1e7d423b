"""`doctor --check`: trains tiny models on this machine's devices, and compares them with a CPU."""

"""The adapter for lm-evaluation-harness. It needs the `eval` extra, and no torch."""

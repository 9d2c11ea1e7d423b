"""Checkpoints: their manifest, tensor files, atomic store and retention."""

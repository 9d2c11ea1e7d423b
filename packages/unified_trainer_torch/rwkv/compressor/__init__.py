"""Lossless compression: an RWKV-7 byte model predicts, and a range coder codes."""

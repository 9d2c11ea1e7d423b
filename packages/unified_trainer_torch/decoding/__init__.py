"""Batched decoding: the caches of a batch's rows, and layers that are quick for a few tokens."""

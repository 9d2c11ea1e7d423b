"""Sampling text from a language model."""

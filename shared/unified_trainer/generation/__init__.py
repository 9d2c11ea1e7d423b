"""Sampling from a language model, and scoring given text, for many prompts at a time."""

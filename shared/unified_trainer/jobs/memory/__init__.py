"""Estimates a run's memory, and compares that with what the machine has."""

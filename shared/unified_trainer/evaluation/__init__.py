"""Losses and metrics over a data set."""

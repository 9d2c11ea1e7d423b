"""Losses and metrics over a whole data set."""

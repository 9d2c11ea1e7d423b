"""Runs an export in the tools that it is made for, so that `export --verify` can compare their results."""

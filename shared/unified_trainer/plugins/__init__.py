"""Finds the backends and the optional packages, without importing one before it is used."""

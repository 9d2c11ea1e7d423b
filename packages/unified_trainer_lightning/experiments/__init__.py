"""From a table to a cross-validated comparison of neural and classical models."""

"""Reads files and data sets as text, records, tables or token ids."""

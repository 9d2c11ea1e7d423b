"""The config of a run: its schema, its files and overrides, and what may change on resume."""

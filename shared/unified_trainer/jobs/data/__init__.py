"""Opens a config's data as a feed and a validation, and describes it for the `data` command."""

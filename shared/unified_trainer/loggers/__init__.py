"""Where the rows of metrics go."""

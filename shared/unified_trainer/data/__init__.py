"""From files to the rows of each step."""

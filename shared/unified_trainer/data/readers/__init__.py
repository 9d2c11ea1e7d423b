"""The parsers of JSON and of delimited text, which `records` and `table` share."""

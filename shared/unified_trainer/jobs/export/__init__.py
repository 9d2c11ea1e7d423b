"""What `export` does."""

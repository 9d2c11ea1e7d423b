"""What `train` does, from a resolved config to the last checkpoint."""

"""The `fit` interface, which the MLX and torch trainers have in common."""

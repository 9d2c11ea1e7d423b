"""The front of `fit`, which the MLX and torch trainers share."""

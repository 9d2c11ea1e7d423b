"""`Trainer`: `fit` for an MLX module and an optimizer of the user's own."""

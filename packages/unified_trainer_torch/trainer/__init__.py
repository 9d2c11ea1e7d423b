"""`Trainer`: `fit` for a torch module and an optimizer of the user's own."""

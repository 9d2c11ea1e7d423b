"""`Trainer`: the interface for a user's own JAX model, Optax optimizer and loader."""

"""`Trainer`: the door for a JAX model, an Optax optimizer and a loader of the user's own."""

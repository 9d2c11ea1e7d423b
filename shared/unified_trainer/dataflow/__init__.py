"""A user's own batches, from their source to the arguments of a loss: limit, collate or bind, transform."""

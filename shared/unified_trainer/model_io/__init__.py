"""Opens a saved model in any format that we read, and puts its tensors into an engine."""

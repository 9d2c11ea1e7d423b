"""The one training loop, with its plan, its health check and the best evaluation."""

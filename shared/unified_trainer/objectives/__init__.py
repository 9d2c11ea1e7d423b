"""The losses beside the next token's, each written once for all backends, and the batches that they take."""

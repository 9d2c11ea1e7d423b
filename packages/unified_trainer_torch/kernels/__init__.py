"""Native kernels: their sources, and what builds and calls them."""

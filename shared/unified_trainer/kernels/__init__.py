"""The C++ and CUDA kernels of all backends: their sources in `csrc/`, and what builds and calls them."""

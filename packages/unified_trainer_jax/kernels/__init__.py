"""JAX's side of the C++ and CUDA kernels in `unified_trainer.kernels`."""

"""MLX's side of the C++ kernels in `unified_trainer.kernels`."""

"""The Triton kernels, and torch's side of the C++ and CUDA ones in `unified_trainer.kernels`."""

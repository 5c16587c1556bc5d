"""Triton kernels. Each module does what its namesake in `mcore` does, and is imported only on a CUDA device."""

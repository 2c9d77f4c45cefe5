"""The CUDA backend: portable Triton kernels, cuBLAS for large products, and graphs."""

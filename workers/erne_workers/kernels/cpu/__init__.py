"""bfloat16 kernels for AVX-512 processors, compiled on first use."""

"""`outrider pack`: writes a model as the CPU kernels read it."""

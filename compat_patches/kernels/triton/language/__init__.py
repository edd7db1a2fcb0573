"""Functions for use inside kernels, where Triton's own language lacks them."""

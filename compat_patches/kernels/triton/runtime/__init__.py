"""Compiles kernels, checks them on this GPU, and launches them."""

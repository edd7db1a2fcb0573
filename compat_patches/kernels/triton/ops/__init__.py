"""The small kernels, each in one file with its launcher."""

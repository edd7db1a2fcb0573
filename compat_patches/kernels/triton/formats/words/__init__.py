"""The ways in which codes lie in 32-bit words. Each file has one way, for every loop that reads it."""

"""Tiny reproductions of each fault, shared by `compat-patches verify`, the tests and the version matrix."""

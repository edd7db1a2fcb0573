"""Runs a packed decoder's steps as CUDA graphs of fused kernels, for any loop that drives it. Start at runner.py.

It knows no model library. What differs between libraries is asked of a `Frontend`.
"""

"""The product of an input and a packed weight.

product.py has the variants and their launches, heuristics.py chooses among them by the estimates in costs.py, and
plan.py keeps to those that have passed checks.py. The kernels are in jit/.
"""

"""Modules and autograd over the kernels. What a module has prepared for its kernel, it owns: see binding.py."""

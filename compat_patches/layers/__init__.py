"""Autograd, torch.compile and torch.fx over the kernels."""

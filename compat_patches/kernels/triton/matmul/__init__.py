"""The product of an input and a packed weight: the choice of a launch here, and the kernels in jit/."""

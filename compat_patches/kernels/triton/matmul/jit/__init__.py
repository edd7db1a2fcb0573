"""The Triton source. Imported only once Triton is known to run on the device.

The kernels compute out[M, N] = x[M, K] @ weight[K, N]. A program takes BLOCK_M rows and BLOCK_N columns, and walks
along K in steps of BLOCK_K. Sizes are run-time values, so the layers of a model share their compiled kernels. These
compile-time arguments recur:

FORMAT, BITS, ZERO_OFFSET  the weight's layout
GROUP_SIZE                 inputs in a group; 0 where the group does not follow from k // GROUP_SIZE, or is always 0
ACT_ORDER                  whether each input's group is read from g_idx
SPAN                       how many weights of a tile share one scale
N_ALIGN, K_ALIGN           a power of two that divides N, or K. With it, the compiler widens loads and drops masks
ADJACENT, REGROUP          how a tile is arranged for the tensor cores; see mma.py
USE_PDL, USE_WGMMA         programmatic dependent launch and asynchronous products; see hopper.py
"""

"""The matmul kernels that are written in Triton's own language.

They compute out[M, N] = x[M, K] @ weight[K, N]. A program takes BLOCK_M rows and BLOCK_N columns, and walks along K in
steps of BLOCK_K. The weight comes as up to six operands, w0 to w5, which only its format's functions read. Sizes are
run-time values, so the layers of a model share their compiled kernels. These fields of META recur:

BITS                of a code
GROUP_SIZE          inputs in a group; 0 where the group does not follow from k // GROUP_SIZE, or is always 0
ACT_ORDER           whether each input's group must be looked up
SPAN                how many weights of a tile share one scale
N_ALIGN, K_ALIGN    a power of two that divides N, or K. With it, the compiler widens loads
WHOLE_N, WHOLE_K    whether the tile divides N, or K, so that no mask is needed
DTYPE               the 16-bit float in which a format gives its values
SCALES_SUMS         whether the scales multiply float32 sums and not weights. A power of two may then move into them
THREADS             the size of the block if the tile goes straight to the tensor cores, else 0
ADJACENT, STRIDE    how many columns a thread holds from the same words, and how far apart they lie; see mma.py
USE_PDL, USE_WGMMA  programmatic dependent launch and asynchronous products; see language/hopper.py
"""

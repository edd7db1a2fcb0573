"""The pipelined matmul kernels, for prompts and batches. They are written in Gluon.

    out[M, N] = x[M, K] @ weight[K, N] + bias[N]

Gluon is Triton's lower-level language, in which a kernel places its own copies and says which thread holds what. A
program stays on its multiprocessor, and goes through tiles of BLOCK_M rows and 128 columns. Ahead of its products, it
copies x, codes and side words into a ring in shared memory: NUM_STAGES stages of BLOCK_K inputs (ring.py).

Four warps multiply 64 columns at a time, which is one SIDE of a tile. As in matmul.py, the product is transposed, so
the unpacked weight stays in registers. hopper_kernel.py gives each side its own warps, and ampere_kernel.py does not.
schedule.py says which program takes which steps of which tile, and tiles.py where a tile's rows and weight are.
The format's `GluonDecoding` says which thread takes which columns, and turns codes into weights.
"""

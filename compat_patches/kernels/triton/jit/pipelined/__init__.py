"""The matmul kernel for prompts and batches on Hopper, for 4-bit weights. It is written in Gluon.

    out[M, N] = x[M, K] @ ((code - zero) * scale)[K, N] + bias[N]

Gluon is Triton's lower-level language, in which a program's warps can have different jobs. One program stays on each
multiprocessor, and goes through tiles of BLOCK_M rows and 128 columns with three groups of four warps:

- The producer copies x, codes, scales and zeros into a ring in shared memory: NUM_STAGES stages of BLOCK_K inputs.
- Two consumers take 64 columns each. They unpack half a stage while the tensor cores still multiply the half before.

Each stage has two barriers: `full` opens when the copies have arrived, and `empty` when both consumers are done.
schedule.py says which program takes which steps of which tile, and columns.py which thread takes which columns.
"""

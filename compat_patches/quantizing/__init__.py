"""Makes GPTQ weights from dense ones, with torch alone. solver.py rounds a matrix, and block.py a decoder block.

As in `formats`, a matrix is [K, N]: a row for each input, and a column for each output.
"""

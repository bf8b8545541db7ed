"""The operations: each checks its arguments and chooses NumPy or CUDA."""

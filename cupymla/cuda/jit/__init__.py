"""Compiles, loads and launches the kernels."""

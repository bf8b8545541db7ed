"""The CUDA sources, shipped as data and compiled by `cupymla.cuda.loader`."""

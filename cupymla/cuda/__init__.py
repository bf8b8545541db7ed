"""The launchers of the kernels in `cupymla.kernels_cu`, and what compiles and loads them."""

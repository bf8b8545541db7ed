"""Every kernel in NumPy: the definition of its result, and the product where there is no GPU."""

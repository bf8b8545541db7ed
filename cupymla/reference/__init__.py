"""Every kernel in NumPy: the definition of its result, and what runs where there is no GPU."""

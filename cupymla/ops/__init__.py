"""The operations: each checks its arguments and chooses a side."""

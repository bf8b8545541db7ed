"""Runs the attention of a transformers model through cupymla. Importing this imports torch and transformers."""

from .patching import new_caches, patch, unpatch

__all__ = ["new_caches", "patch", "unpatch"]

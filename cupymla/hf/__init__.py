"""Runs the attention of a transformers model through cupymla. Importing this imports torch and transformers."""

from .patching import patch, unpatch

__all__ = ["patch", "unpatch"]

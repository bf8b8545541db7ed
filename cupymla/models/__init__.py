"""Whole layers, from Hugging Face checkpoints."""

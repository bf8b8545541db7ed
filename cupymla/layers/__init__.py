"""Attention layers, built from parts that know nothing of checkpoints."""

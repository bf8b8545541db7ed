"""The commands of `python -m cupymla`."""

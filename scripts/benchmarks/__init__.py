"""Times cupymla beside its peers. Run by scripts/benchmark."""

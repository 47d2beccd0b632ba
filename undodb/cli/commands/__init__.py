"""The commands, by subject. Each docstring is its help."""

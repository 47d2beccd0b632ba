"""Runs other people's SQL with and without undodb, and undoes whatever gets a handle."""

"""Mistakes on a database that keeps working, each repaired and compared with a twin that was spared it."""

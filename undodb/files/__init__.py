"""Tools that write, move and delete files under one root, and can be undone."""

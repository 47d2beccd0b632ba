"""Tools, tasks and the worker. Like the guard, they are flows, which a connection carries out."""

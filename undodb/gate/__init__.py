"""The gate: judges each call, runs it, and hands back its action. It does no I/O of its own."""

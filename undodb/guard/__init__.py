"""The guard: judges each call, runs it, and hands back its action. One logic serves sync and async."""

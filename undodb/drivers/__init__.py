"""The ways to the gate: each carries out its I/O requests, and decides nothing."""

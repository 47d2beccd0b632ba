"""How much damage scripted agents leave in a simulated company, with and without undodb."""

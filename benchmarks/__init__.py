"""Measures undodb beside an untracked database and two peers. Run `./dev bench --help`."""

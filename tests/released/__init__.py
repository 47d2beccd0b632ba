"""What each release has promised to keep: its migrations, its stored history and its public names."""

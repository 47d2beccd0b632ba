"""What the command line, the console and the other ways in have in common. Private."""

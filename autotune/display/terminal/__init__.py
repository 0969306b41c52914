"""Summaries for the terminal. Each writes to the console that a command hands it."""

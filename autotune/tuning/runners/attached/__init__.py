"""Trials of the command after `--`: its first run, its edited copies, and the workers for them."""

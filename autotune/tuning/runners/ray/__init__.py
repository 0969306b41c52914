"""Trials on Ray: warm actors in worker groups, each run with a deadline."""

"""The time of a step, by category."""

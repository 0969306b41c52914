"""This runner runs trials on groups of warm Ray actors, each trial with a deadline."""

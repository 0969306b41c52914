"""Trials that are the user's own launcher. They need no Ray."""

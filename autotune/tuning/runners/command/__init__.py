"""This runner runs the user's own command for each trial, and needs no Ray."""

"""This folder holds all that is specific to the built-in trainer."""

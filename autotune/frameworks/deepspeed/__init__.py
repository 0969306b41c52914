"""This folder holds all that is specific to DeepSpeed."""

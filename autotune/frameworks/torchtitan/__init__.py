"""This folder holds all that is specific to PyTorch's torchtitan."""

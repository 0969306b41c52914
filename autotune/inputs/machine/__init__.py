"""These modules find out what this machine has: GPUs, drivers, memory, packages and scripts.

scripts/setup_torch.py imports this package before anything is installed, so it imports nothing.
"""

"""Read a config.json through transformers or diffusers, and profile its layers on fake tensors.

The driver runs this package in another process. `describe.py` is the place to start.
"""

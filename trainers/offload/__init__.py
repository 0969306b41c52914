"""Offload moves tensors off the device, to the host's memory or its disk."""

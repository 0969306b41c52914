"""Tensors that leave the device, for the host's memory or its disk."""

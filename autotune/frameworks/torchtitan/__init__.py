"""PyTorch's torchtitan."""

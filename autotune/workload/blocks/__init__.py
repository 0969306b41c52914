"""The blocks that layers are made of. Each declares its matrices, saved tensors and kernels."""

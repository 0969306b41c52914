"""These are GPUs as the hook in a user's command reports them."""

H100 = {
    "name": "NVIDIA H100 80GB HBM3",
    "platform": "cuda",
    "memory_bytes": 80 * 2**30,
    "bf16": True,
    "capability": [9, 0],
}

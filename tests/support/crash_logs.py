"""Make up logs of runs that ran out of memory, in torch's own words."""

FORWARD = '  File "modeling_qwen3.py", line 82, in forward\n'


def message(requested=0.75, allocated=78.0, unused=0.3, others=(), capacity=79.19, gpu=0, own=None):
    """Return the message of torch 2.4 and later. Every size is in GiB."""
    process = allocated + unused + 0.6
    free = capacity - process - sum(others)
    listed = "".join(
        f"Process {n + 40} has {x:.2f} GiB memory in use. " for n, x in enumerate(others)
    )
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {requested:.2f} GiB. "
        f"GPU {gpu} has a total capacity of {capacity:.2f} GiB of which {free:.2f} GiB is free. "
        f"{listed}{own or 'Including non-PyTorch memory, this process'} has {process:.2f} GiB "
        f"memory in use. Of the allocated memory {allocated:.2f} GiB is allocated by PyTorch, and "
        f"{unused:.2f} GiB is reserved by PyTorch but unallocated. If reserved but unallocated "
        "memory is large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid "
        "fragmentation.\n"
    )


def crash_log(frames=FORWARD, **sizes):
    """Return a traceback with these frames, and the message for these sizes."""
    return f"Traceback (most recent call last):\n{frames}{message(**sizes)}"

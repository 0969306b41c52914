"""Megatron's and torchtitan's own training loops, run as one rank on a fake GPU.

`tracing.trace` is the way in, and imports no torch. The other modules change torch for good, so
only the process that it starts imports them.
"""

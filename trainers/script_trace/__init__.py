"""Run one rank of the user's own Megatron-LM or torchtitan script on the fake GPU.

This runs in the user's own Python, which need not have autotune. So it imports only the standard
library, torch, `fake_gpu/` and `attach/`. `start.py` is where it starts, and
`autotune/tuning/runners/script_trace/process.py` is the other end.
"""

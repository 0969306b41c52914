"""Trace the exports of some runs in Megatron's and torchtitan's own loops, for the benchmarks."""

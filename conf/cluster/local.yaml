# This machine: its GPUs if torch sees any, else its CPU.
device: local

"""What this machine has: its GPUs, drivers, memory and packages."""

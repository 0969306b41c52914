"""`autotune calibrate`: kernels, transfers and collectives, each timed alone."""

"""`autotune calibrate` times kernels, transfers and collectives, each by itself."""

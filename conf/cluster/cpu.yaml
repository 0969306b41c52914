# This machine's CPU. A device is one process on one core.
device: cpu
platform: cpu
devices: 2

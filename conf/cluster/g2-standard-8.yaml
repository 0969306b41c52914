# Google Cloud: 1 x l4, 16 Gb/s of TCP.
# Source: Cyclenerd/google-cloud-pricing-cost-calculator;
# Cyclenerd/google-cloud-compute-machine-types.
device: l4
name: g2-standard-8
devices: 1
devices_per_node: 1
nic_gbps_per_node: 16
fabric: tcp
host_memory: 32GiB

# Google Cloud: 4 x l4, 50 Gb/s of TCP.
# Source: Cyclenerd/google-cloud-pricing-cost-calculator;
# Cyclenerd/google-cloud-compute-machine-types.
device: l4
name: g2-standard-48
devices: 4
devices_per_node: 4
nic_gbps_per_node: 50
fabric: tcp
host_memory: 192GiB

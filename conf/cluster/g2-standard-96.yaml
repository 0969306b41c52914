# Google Cloud: 8 x l4, 100 Gb/s of TCP.
# Source: Cyclenerd/google-cloud-pricing-cost-calculator;
# Cyclenerd/google-cloud-compute-machine-types.
device: l4
name: g2-standard-96
devices: 8
devices_per_node: 8
nic_gbps_per_node: 100
fabric: tcp
host_memory: 384GiB

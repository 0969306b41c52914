# AMD Instinct MI300X, 192 GB.
# Source: Stas Bekman, Machine Learning Engineering Open Book; memory from public driver output; NICs from AMD's ZAYA1 post.
device: mi300x
platform: rocm
devices: 8
devices_per_node: 8
memory: 196592MiB
formats: [fp32, bf16]
bf16_tflops: 1307
memory_gb_per_s: 5300
link_gb_per_s: 448
nic_gbps_per_node: 3200

# NVIDIA's NeMo AutoModel: FSDP2 around layers from Transformer Engine.
extends: generic
name: automodel
version: NeMo AutoModel of 2026
aliases: [nemo-automodel]
choices:
  technique: [null]
  balanced_muon: [false]
  collective_dtype: [null]
usual:
  zero: 3
sharding: fsdp2
pipeline_runtime: torch
casts_weights: true
fused_elementwise: true
vendor_attention: true
in_place_loss: false

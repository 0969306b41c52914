# ModelScope's ms-swift, on the Hugging Face Trainer.
extends: transformers
name: swift
tool: swift
version: ms-swift 4.6
aliases: [ms-swift]
# It loads 16-bit weights and steps those. Only FSDP and DeepSpeed add an fp32 copy.
needs:
  zero: {master_weights: [true]}
usual:
  recompute: full
  master_weights: false

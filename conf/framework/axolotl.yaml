# Axolotl, on the Hugging Face Trainer.
extends: transformers
name: axolotl
tool: axolotl
version: Axolotl 0.19
# It loads 16-bit weights and steps those. Only FSDP and DeepSpeed add an fp32 copy.
needs:
  zero: {master_weights: [true]}
usual:
  master_weights: false
kbit_upcast: false  # it calls prepare_model_for_kbit_training, and then casts back
tf32: true
expandable_segments: true  # it sets this itself, unless you have

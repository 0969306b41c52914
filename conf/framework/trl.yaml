# TRL's trainers, on the Hugging Face Trainer.
extends: transformers
name: trl
tool: trl
version: TRL 1.20
# It loads fp32 weights unless it is given a dtype, and never upcasts those of a 4-bit model.
loss_kernel: tiled
usual:
  recompute: full
  fused_loss: true  # it makes the logits one tile at a time

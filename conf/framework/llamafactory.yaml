# LLaMA-Factory, on the Hugging Face Trainer.
extends: transformers
name: llamafactory
tool: llamafactory
version: LLaMA-Factory 0.9.5
aliases: [llama-factory]
# It casts the trained weights to fp32 unless pure_bf16 is set, and leaves the frozen ones alone.
usual:
  recompute: full
expandable_segments: true  # its launcher sets this, though only when it starts torchrun

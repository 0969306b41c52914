# LoRA fine-tuning with TRL that is too large for an 80 GB GPU. See docs/out-of-memory.md.
model_name_or_path: Qwen/Qwen3-8B
dataset_name: data
output_dir: out
dtype: bfloat16
max_length: 4096

per_device_train_batch_size: 8
gradient_accumulation_steps: 2
gradient_checkpointing: false

use_peft: true
lora_target_modules: all-linear

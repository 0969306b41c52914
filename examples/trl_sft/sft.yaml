# LoRA fine-tuning with TRL, as people set it up to be safe. Run make_data.py first.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: data
output_dir: out
max_length: 256

per_device_train_batch_size: 1
gradient_accumulation_steps: 8
gradient_checkpointing: true

learning_rate: 2.0e-4
num_train_epochs: 1
use_peft: true
lora_r: 8
lora_target_modules: all-linear

# Remove these two lines on a GPU.
use_cpu: true
bf16: false

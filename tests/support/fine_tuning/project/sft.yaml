# My fine-tuning run.
model_name_or_path: ./tiny-llama
dataset_name: ./data/sft
output_dir: out
max_length: 256

per_device_train_batch_size: 1  # to be safe
gradient_accumulation_steps: 8
gradient_checkpointing: true

learning_rate: 2.0e-5
num_train_epochs: 1
save_steps: 2
use_cpu: true
bf16: false
report_to: none
use_peft: true
lora_r: 8
lora_alpha: 8
lora_dropout: 0.05
lora_target_modules: all-linear

model_name_or_path: ./tiny-llama
dataset_name: ./data/dpo
output_dir: out
per_device_train_batch_size: 1
gradient_accumulation_steps: 4
learning_rate: 1.0e-3
use_cpu: true
bf16: false

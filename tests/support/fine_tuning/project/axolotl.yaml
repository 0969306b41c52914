base_model: ./tiny-llama
datasets:
  - path: ./data/alpaca/train.jsonl
    type: alpaca
output_dir: ./out
hub_model_id: someone/model
adapter: lora
lora_r: 8
lora_alpha: 8
lora_target_linear: true
# The default kernels need CUDA.
lora_mlp_kernel: false
lora_qkv_kernel: false
lora_o_kernel: false
lora_embedding_kernel: false
sequence_len: 512
micro_batch_size: 1
gradient_accumulation_steps: 4
gradient_checkpointing: true
learning_rate: 0.001
optimizer: adamw_torch
dataset_num_proc: 1
dataloader_num_workers: 0
bf16: false

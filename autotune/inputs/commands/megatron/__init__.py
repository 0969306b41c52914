"""Read and edit a command that runs Megatron-LM, such as torchrun pretrain_gpt.py."""

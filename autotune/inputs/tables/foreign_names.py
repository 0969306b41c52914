"""The names that other tools give to a run table's columns.

Each table maps a column to a list of names, separated by spaces. Case and punctuation in a header
do not matter.
"""

# These mean exactly the column, as Megatron, torchtitan, DeepSpeed and Hugging Face spell it.
SYNONYMS_BY_COLUMN = {
    "layers": "num_layers n_layers n_layer num_hidden_layers",
    "hidden": "hidden_size hidden_dim d_model n_embd",
    "heads": "num_heads n_heads n_head attention_heads num_attention_heads",
    "kv_heads": "num_kv_heads n_kv_heads key_value_heads num_key_value_heads num_query_groups",
    "head_dim": "head_size kv_channels",
    "ffn_hidden": "ffn_hidden_size ffn_dim intermediate_size d_ff",
    "vocab": "vocab_size vocabulary vocabulary_size",
    "tied_embeddings": "tie_embeddings tie_word_embeddings",
    "experts": "num_experts n_experts num_local_experts n_routed_experts num_moe_experts",
    "experts_per_token": "num_experts_per_tok num_experts_per_token moe_router_topk",
    "expert_ffn_hidden": "moe_intermediate_size moe_ffn_hidden_size",
    "seq_len": "seq_length sequence_len sequence_length max_seq_len max_seq_length context_length",
    "global_batch": "global_batch_size gbs",
    "lora_rank": "lora_r",
    "device": "gpu gpu_type gpu_name gpu_model device_type device_name accelerator",
    "devices": "gpus num_gpus n_gpus gpu_count num_devices n_devices device_count world_size",
    "devices_per_node": "gpus_per_node nproc_per_node",
    "dp": "dp_size dp_degree data_parallel data_parallel_size data_parallel_degree",
    "tp": (
        "tp_size tp_degree tensor_parallel tensor_parallel_size tensor_parallel_degree "
        "tensor_model_parallel_size"
    ),
    "cp": "cp_size cp_degree context_parallel context_parallel_size context_parallel_degree",
    "pp": (
        "pp_size pp_degree pipeline_parallel pipeline_parallel_size pipeline_parallel_degree "
        "pipeline_model_parallel_size pipeline_stages"
    ),
    "ep": (
        "ep_size ep_degree expert_parallel expert_parallel_size expert_parallel_degree "
        "expert_model_parallel_size"
    ),
    "vpp": "vpp_size virtual_pipeline_model_parallel_size num_virtual_stages_per_pipeline_rank",
    "pp_schedule": "pipeline_schedule pipeline_parallel_schedule",
    "micro_batch": (
        "micro_batch_size mbs per_device_train_batch_size per_device_batch_size "
        "train_micro_batch_size_per_gpu"
    ),
    "sequence_parallel": "sequence_parallelism enable_sequence_parallel",
    "tp_overlap": "tp_comm_overlap async_tp",
    "zero": "zero_stage zero_level",
    "recompute": (
        "recomputation activation_recompute activation_checkpointing gradient_checkpointing"
    ),
    "compile": "compiled torch_compile",
    "step_time_s": "step_time_sec step_time_seconds seconds_per_step",
    "tokens_per_s_per_device": (
        "tokens_per_s_per_gpu tokens_per_sec_per_gpu tokens_per_second_per_gpu "
        "tokens_per_sec_per_device tokens_per_second_per_device tokens/s/gpu tokens/s/device "
        "tokens/sec/gpu"
    ),
}

# These say something about the column, but in other units, with other values, or with more than
# one meaning.
RELATED_BY_COLUMN = {
    "framework": "library trainer training_framework",
    "global_batch": "batch train_batch effective_batch",
    "micro_batch": (
        "batch bs mb local_batch train_batch per_gpu_batch gradient_accumulation_steps "
        "accumulation_steps grad_accum grad_accum_steps micro_batches"
    ),
    "adapter": "lora qlora peft",
    "lora_targets": "target_modules lora_target_modules",
    "device_memory_gib": "gpu_memory vram",
    "tp": "model_parallel tensor_model_parallel",
    "pp": "pipeline pipeline_model_parallel",
    "vpp": "vp virtual_pipeline virtual_stages",
    "sequence_parallel": "sp seq_parallel",
    "offload": (
        "offloading cpu_offload cpu_offloading offload_optimizer optimizer_offload offload_param"
    ),
    "zero": (
        "fsdp sharding sharding_strategy zero1 zero2 zero3 zero_optimization deepspeed_stage "
        "distributed_optimizer"
    ),
    "attention_kernel": (
        "attention attention_backend attn_implementation flash_attention flash_attn "
        "attn_backend attn_impl flash_attention_version flex_attention fused_attention"
    ),
    "recompute": (
        "ac checkpointing recompute_granularity recompute_activations checkpoint_activations "
        "grad_checkpoint grad_ckpt remat"
    ),
    "optimizer": "optim",
    "precision": "dtype torch_dtype mixed_precision bf16 fp16 fp8",
    "scaling": "fp8_recipe",
    "status": "oom outcome",
    "step_time_s": "step_time iteration_time iter_time time_per_step",
    "tokens_per_s_per_device": "throughput tokens_per_s tps wps",
    "peak_reserved_gib": "memory peak_memory peak_mem max_memory peak reserved max_memory_reserved",
    "peak_allocated_gib": "allocated max_memory_allocated",
}

# One of these words anywhere in a name is worth a note: these columns change a prediction most.
HINTS_BY_COLUMN = {
    "micro_batch": "micro microbatch mbs",
    "tp": "tp tensor",
    "pp": "pp pipe pipeline",
    "cp": "cp ulysses",
    "ep": "ep",
    "zero": "zero fsdp",
    "recompute": "recompute ac ckpt checkpointing",
}

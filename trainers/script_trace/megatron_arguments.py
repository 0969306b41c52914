"""Check and change Megatron's parsed arguments, so that its own code can run on the fake GPU."""

from argparse import Namespace
from collections.abc import Iterator

from .messages import CannotFollow

ENGINE = "which only Transformer Engine's kernels run"
ON_THE_HOST = "which holds real tensors on the host"
FROM_THE_DATA = "whose shapes depend on your data"
# A trace cannot follow these arguments unless they are off.
UNFOLLOWED = {
    "fp8": f"--fp8-format, {ENGINE}",
    "fp4": f"--fp4-format, {ENGINE}",
    "tp_comm_overlap": f"--tp-comm-overlap, {ENGINE}",
    "delay_wgrad_compute": f"--delay-wgrad-compute, {ENGINE}",
    "use_precision_aware_optimizer": f"--use-precision-aware-optimizer, {ENGINE}",
    "use_transformer_engine_op_fuser": f"--use-transformer-engine-op-fuser, {ENGINE}",
    "use_te_activation_func": f"--use-te-activation-func, {ENGINE}",
    "optimizer_cpu_offload": f"--optimizer-cpu-offload, {ON_THE_HOST}",
    "cpu_offloading_num_layers": f"--cpu-offloading-num-layers, {ON_THE_HOST}",
    "fine_grained_activation_offloading": f"--fine-grained-activation-offloading, {ON_THE_HOST}",
    "use_cpu_initialization": f"--use-cpu-initialization, {ON_THE_HOST}",
    "use_nccl_ub": "--use-nccl-ub, whose buffers NCCL allocates",
    "sft": f"--sft, {FROM_THE_DATA}",
    "sequence_packing_scheduler": f"--sequence-packing-scheduler, {FROM_THE_DATA}",
    "dataloader_inter_document_masking": f"--dataloader-inter-document-masking, {FROM_THE_DATA}",
    "experimental_attention_variant": "--experimental-attention-variant, which needs its kernels",
    "yaml_cfg": "--yaml-cfg, which replaces the flags",
}
# Transformer Engine fuses these, and Megatron has plain code that saves the same tensors.
ROPE_FUSIONS = {"apply_rope_fusion": "fused RoPE"}
EXPERT_FUSIONS = {
    "moe_grouped_gemm": "grouped GEMM",
    "moe_permute_fusion": "fused permutation",
    "moe_router_fusion": "fused routing",
}
# These name the user's files or services. None bears on a step's memory.
UNSET = (
    *("data_path", "train_data_path", "valid_data_path", "test_data_path", "data_args_path"),
    *("per_split_data_args_path", "per_dataset_sequences_path", "data_cache_path"),
    *("tokenizer_model", "vocab_file", "merge_file", "load", "save", "pretrained_checkpoint"),
    *("tensorboard_dir", "wandb_project", "exit_interval", "exit_duration_in_mins"),
    *("gpu_sniff_test_interval", "flight_recorder_dump_path"),
)
SWITCHED_OFF = (
    *("async_save", "enable_one_logger", "log_energy", "log_straggler", "skip_train"),
    *("enable_ft_package", "inprocess_restart"),
)
FLASH_BACKENDS = ("auto", "flash", "fused")
LEAST_STEPS = 3


def require_followed(args: Namespace) -> None:
    """Raise CannotFollow, with each setting that a trace cannot follow and the reason."""
    if reasons := list(_unfollowed(args)):
        raise CannotFollow(*reasons)


def _unfollowed(args: Namespace) -> Iterator[str]:
    values = vars(args)  # Releases differ in which arguments they have.
    yield from (reason for name, reason in UNFOLLOWED.items() if values.get(name))
    if values.get("moe_token_dispatcher_type") == "flex" or values.get("moe_enable_deepep"):
        yield "--moe-token-dispatcher-type flex, whose buffers DeepEP allocates"
    has_graphs = values.get("cuda_graph_impl") not in (None, "none")
    if has_graphs or values.get("enable_cuda_graph") or values.get("external_cuda_graph"):
        yield "CUDA graphs, which have memory pools of their own"
    if values.get("optimizer") != "adam":
        yield f"--optimizer {values.get('optimizer')}, since it follows only Adam"
    kernel = values.get("cross_entropy_fusion_impl", "native")
    if values.get("cross_entropy_loss_fusion") and kernel != "native":
        yield f"--cross-entropy-fusion-impl {kernel}, whose kernel needs a GPU"
    is_local = args.transformer_impl == "local"
    if values.get("multi_latent_attention") and not (is_local or uses_flash_attention(args)):
        yield f"latent attention that is not fused, {ENGINE}"
    if values.get("hybrid_layer_pattern") or values.get("hybrid_override_pattern"):
        yield "a hybrid's layers, whose kernels need a GPU"
    if "moe_act" in str(values.get("recompute_modules")):
        yield f"--recompute-modules moe_act, {ENGINE}"
    if values.get("moe_shared_expert_overlap") and values.get("tensor_model_parallel_size") != 1:
        yield f"--moe-shared-expert-overlap with tensor parallelism, {ENGINE}"


def without_files(args: Namespace, vocab: int) -> None:
    """Change the arguments so that no data, tokenizer, checkpoint or tracker is needed."""
    values = vars(args)
    values.update(dict.fromkeys(values.keys() & UNSET))
    values.update(dict.fromkeys(values.keys() & SWITCHED_OFF, False))
    values.update(mock_data=True, tokenizer_type="NullTokenizer", vocab_size=vocab)
    values.update(fake_process_group=True, eval_iters=0, rerun_mode="disabled")
    if args.train_iters:
        args.train_iters = max(args.train_iters, LEAST_STEPS)


def uses_flash_attention(args: Namespace) -> bool:
    """Return whether the real run would take a kernel that holds no scores."""
    backend = getattr(args.attention_backend, "name", args.attention_backend)
    is_16_bit = args.bf16 or args.fp16
    return bool(args.transformer_impl != "local" and is_16_bit and backend in FLASH_BACKENDS)


def with_local_layers(args: Namespace) -> Iterator[str]:
    """Take Transformer Engine out of the arguments, and yield what stands in for it."""
    if args.transformer_impl != "local":
        kernel = "flash" if uses_flash_attention(args) else "unfused"
        yield f"Megatron's local layers and {kernel} attention in place of Transformer Engine"
        if args.context_parallel_size > 1:
            yield "assumed buffers in place of its ring for context parallelism"
    args.transformer_impl = "local"
    args.no_persist_layer_norm, args.persist_layer_norm = True, False
    has_rope = args.position_embedding_type == "rope" or args.use_rotary_position_embeddings
    in_use = (ROPE_FUSIONS if has_rope else {}) | (EXPERT_FUSIONS if args.num_experts else {})
    if fused := [kernel for name, kernel in in_use.items() if getattr(args, name, False)]:
        yield f"plain code in place of {', '.join(fused)}"
    vars(args).update(dict.fromkeys(ROPE_FUSIONS | EXPERT_FUSIONS, False))
    if args.num_experts:
        yield "equal loads on the experts in place of the router's choices"

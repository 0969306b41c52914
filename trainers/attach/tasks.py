"""Describe the method that a Trainer trains with, from its class and its arguments."""

import re
from typing import Any

METHOD_IN_A_CLASS = re.compile(
    r"(DPO|ORPO|CPO|Reward|Pairwise|GRPO|RLOO|KTO|PPO|GKD|Distillation|EBFT)Trainer$"
)
CLASSIFIERS = ("ForSequenceClassification", "ForImageClassification")
WITHOUT_REFERENCE = ("orpo", "simpo")  # LLaMA-Factory runs these losses in its DPO trainer.
TASK_ARGUMENTS = (
    *("precompute_ref_log_probs", "beta", "max_prompt_length", "max_completion_length"),
    *("use_vllm", "vllm_mode", "vllm_gpu_memory_utilization", "vllm_tensor_parallel_size"),
    "vllm_enable_sleep_mode",
)


def describe_task(trainer: Any, config: Any) -> dict[str, Any]:
    """Return the fields `method` and `task_arguments` of `Setup`."""
    method, given = _method(trainer), trainer.args
    arguments = {name: getattr(given, name) for name in TASK_ARGUMENTS if hasattr(given, name)}
    if method == "classify":
        arguments["num_labels"] = getattr(config, "num_labels", None)
    return {"method": method, "task_arguments": arguments}


def _method(trainer: Any) -> str:
    loss_type = getattr(trainer, "loss_type", None)
    if loss_type in WITHOUT_REFERENCE:
        return str(loss_type)
    for kind in type(trainer).__mro__:
        if match := METHOD_IN_A_CLASS.search(kind.__name__):
            return match[1].lower()
    # PEFT and the sharding libraries may have wrapped the model.
    classes = (type(module).__name__ for module in trainer.model.modules())
    return "classify" if any(name.endswith(CLASSIFIERS) for name in classes) else ""

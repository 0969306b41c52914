"""Find the task that a Trainer's command trains, and the keys of `job` that go with it."""

from collections.abc import Iterator, Mapping
from typing import Any

from autotune.inputs.commands.trainer.stated import Stated
from autotune.inputs.commands.words import UserCommand
from autotune.inputs.config.typed import convert
from autotune.schema.reports import Setup
from autotune.schema.tasks import TaskName

# The tools' names for their methods. Those of one task make the same passes, with other losses.
TASK_BY_METHOD: dict[str, TaskName] = {
    **dict.fromkeys(("dpo", "ipo", "orpo", "simpo", "cpo"), "dpo"),
    **dict.fromkeys(("reward", "rm", "pairwise"), "reward"),
    **dict.fromkeys(("grpo", "gdpo", "rloo"), "grpo"),
    "classify": "classify",
}
WITHOUT_REFERENCE = ("orpo", "simpo", "cpo")
UNMODELLED_METHODS = ("kto", "ppo", "gkd", "distillation", "ebft")
# These are TRL's names. The hook reports the same ones.
TASK_KEYS = (
    *("precompute_ref_log_probs", "beta", "max_prompt_length", "max_completion_length"),
    *("use_vllm", "vllm_mode", "vllm_gpu_memory_utilization", "vllm_tensor_parallel_size"),
    *("vllm_enable_sleep_mode", "num_labels"),
)
METHOD_KEYS = ("rl", "stage", "rlhf_type", "pref_loss", "reward_model", "task_type")
TRL_DEFAULTS = {
    "max_completion_length": 512,
    "vllm_mode": "colocate",
    "vllm_gpu_memory_utilization": 0.3,
}
DEFAULTS_BY_TOOL: dict[str, dict[str, Any]] = {
    "axolotl": {"vllm_gpu_memory_utilization": 0.9},
    "swift": {"beta": 0.04, "vllm_gpu_memory_utilization": 0.9},
}
RLOO_BETA = 0.05
ASSUMED_PROMPT_LEN = 512


def stated_method(stated: Stated, command: UserCommand) -> str:
    """Return the tool's name for the method that the command states, or "" for plain training."""
    values, action = stated.values, next(iter(command.arguments), "")
    if values.get("reward_model") is True:
        return "reward"
    if values.get("task_type") == "seq_cls":
        return "classify"
    if action == "rlhf":
        return str(values.get("rlhf_type", "dpo"))
    if values.get("stage") == "dpo" and values.get("pref_loss") in WITHOUT_REFERENCE:
        return str(values["pref_loss"])
    # TRL's scripts also run as `python -m trl.scripts.dpo` and as `dpo.py`.
    script = command.name.removesuffix(".py").rpartition(".")[2]
    named = (action, values.get("stage"), values.get("rl"), script)
    return next((name for name in named if name in (*TASK_BY_METHOD, *UNMODELLED_METHODS)), "")


def stated_task_arguments(stated: Stated, method: str) -> dict[str, Any]:
    """Return the values of TASK_KEYS, as the command states them or as its tool defaults them."""
    values = TRL_DEFAULTS | DEFAULTS_BY_TOOL.get(stated.tool.name, {})
    if method == "rloo":
        values["beta"] = RLOO_BETA
    values |= stated.values
    # Axolotl has a section for TRL's keys, and one for vLLM's.
    values |= _section(values, "trl")
    values |= {f"vllm_{key}": value for key, value in _section(values, "vllm").items()}
    return {key: values[key] for key in TASK_KEYS if key in values}


def task_keys(setup: Setup) -> dict[str, Any]:
    """Return `job.task` and its own keys, or nothing if the model decides the task."""
    task, given = TASK_BY_METHOD.get(setup.method or ""), setup.task_arguments
    if task is None:
        return {}
    keys: dict[str, Any] = {"task": task}
    if task == "dpo":
        precomputes = bool(given.get("precompute_ref_log_probs"))
        keys["precompute_reference"] = precomputes or setup.method in WITHOUT_REFERENCE
    elif task == "classify":
        keys["labels"] = given.get("num_labels")
    elif task == "grpo":
        keys |= _grpo_lengths(setup) | _vllm_keys(given) | {"kl_beta": given.get("beta") or 0}
    return keys


def task_notes(setup: Setup) -> Iterator[str]:
    """Yield what the estimate assumes of the task, or leaves out of it."""
    given = setup.task_arguments
    if setup.method in UNMODELLED_METHODS:
        yield f"{setup.method} is estimated as plain fine-tuning, which needs less time and memory."
    if TASK_BY_METHOD.get(setup.method or "") != "grpo":
        return
    if not (setup.tokens_per_example or given.get("max_prompt_length")):
        yield (
            f"The command does not state its prompts' length, so {ASSUMED_PROMPT_LEN} tokens are "
            "assumed. Set job.prompt_len, and job.seq_len for a prompt with its completion."
        )
    if given.get("use_vllm") and given.get("vllm_enable_sleep_mode"):
        yield "vLLM's sleep mode is not estimated, so training has more memory than is shown."


def _grpo_lengths(setup: Setup) -> dict[str, int]:
    given = setup.task_arguments
    longest = given.get("max_completion_length") or TRL_DEFAULTS["max_completion_length"]
    new_tokens = convert("max_completion_length", longest, int)
    if seq_len := setup.tokens_per_example:
        return {"seq_len": seq_len, "prompt_len": max(0, seq_len - new_tokens)}
    stated_len = given.get("max_prompt_length") or ASSUMED_PROMPT_LEN
    prompt_len = convert("max_prompt_length", stated_len, int)
    return {"seq_len": prompt_len + new_tokens, "prompt_len": prompt_len}


def _vllm_keys(given: Mapping[str, Any]) -> dict[str, Any]:
    if not given.get("use_vllm"):
        return {}
    if given.get("vllm_mode") == "server":
        return {"vllm_share": 0}
    share = given.get("vllm_gpu_memory_utilization") or TRL_DEFAULTS["vllm_gpu_memory_utilization"]
    return {"vllm_share": share, "vllm_tp": given.get("vllm_tensor_parallel_size") or 1}


def _section(values: Mapping[str, Any], name: str) -> dict[str, Any]:
    section = values.get(name)
    if not isinstance(section, dict):
        return {}
    return {key: value for key, value in section.items() if value is not None}

"""Start the scripts that measure real trainers on CPU ranks, in the environment that has TRL."""

import json
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe
from autotune.tuning.runners.command.process import free_port

ROOT = Path(__file__).parents[1]
TRL_PYTHON = ROOT / ".venv/stacks/trl/bin/python"
ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "disabled",
    "DS_ACCELERATOR": "cpu",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests/support/fine_tuning/project'}",
}

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 6,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 2048,
    "pad_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
}
# Accelerate shards with these only on a GPU, unless it is patched.
SHARDING_LIBRARIES = ("fsdp1", "fsdp2", "deepspeed")


def deepspeed_config(problem: Problem, recipe: Recipe) -> dict[str, Any]:
    """Return the config with which the Trainer runs this recipe under DeepSpeed on a CPU."""
    framework = problem.framework
    batch = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size")
    return {
        **dict.fromkeys(batch, "auto"),
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        "data_types": {"grad_accum_dtype": recipe.grad_dtype},
        "zero_force_ds_cpu_optimizer": False,  # It would be compiled.
        "zero_optimization": {
            "offload_optimizer": {"device": "cpu" if recipe.steps_on_host else "none"},
            "stage": recipe.zero,
            "overlap_comm": recipe.dp_overlap,
            "reduce_bucket_size": framework.deepspeed_reduce_bucket or "auto",
            "stage3_prefetch_bucket_size": framework.deepspeed_prefetch_bucket or "auto",
            "stage3_param_persistence_threshold": "auto",
            "stage3_max_live_parameters": framework.deepspeed_max_live_parameters,
            "stage3_max_reuse_distance": framework.deepspeed_max_reuse_distance,
            "sub_group_size": framework.deepspeed_sub_group,
        },
    }


def measured_peaks(
    script: str, runs: Sequence[dict[str, Any]], scratch: Path, library: str | None, ranks: int
) -> list[int]:
    """Give these cases to a script in `users_script`, and return their peaks in bytes."""
    (scratch / "cases.json").write_text(json.dumps(runs))
    variables = os.environ | ENVIRONMENT | {"HF_HOME": str(scratch / "cache")}
    if library in SHARDING_LIBRARIES:
        variables["ON_A_CPU"] = library
    command = [str(TRL_PYTHON)]
    if ranks > 1:
        command += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command += [str(ROOT / "scripts/users_script" / script), str(scratch / "cases.json")]
    finished = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr
    return [int(size) for size in re.findall(r"^peak_bytes (\d+)", finished.stdout, re.MULTILINE)]

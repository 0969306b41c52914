"""Give a warm worker the environment and the arguments that the exported launch gives a rank."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import DistributedType, check_cuda_p2p_ib_support
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import HfArgumentParser

from autotune.frameworks.transformers.accelerate import accelerate_config
from autotune.frameworks.transformers.configs import liger_config, training_arguments
from autotune.schema.errors import AutotuneError
from autotune.schema.run import Run

TRIAL_FLAGS = {
    "save_strategy": "no",
    "logging_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "train_sampling_strategy": "sequential",  # so that all recipes have the same rows in a step
}
# Any other key of Accelerate's config is its variable in lower case.
RENAMED = {"fsdp_transformer_layer_cls_to_wrap": "FSDP_TRANSFORMER_CLS_TO_WRAP"}
SHARED_ACROSS_GROUPS = "already managed by another FSDP group"  # in torch's message
RAM_EFFICIENT_LOADING = "FSDP_CPU_RAM_EFFICIENT_LOADING"


@contextmanager
def launched(run: Run, device: torch.device) -> Iterator[str]:
    """Act as a rank of `accelerate launch` in the block, and yield a folder for its output.

    Enter it inside the process group, which Accelerate then uses.
    """
    variables = _variables(accelerate_config(run.problem, run.recipe), device)
    allowed_tf32 = torch.get_float32_matmul_precision()
    with (
        mock.patch.dict(os.environ, variables),
        tempfile.TemporaryDirectory() as folder,
        _attention_backend(run),
    ):
        try:
            yield folder
        except ValueError as error:
            if SHARED_ACROSS_GROUPS not in str(error):
                raise
            raise AutotuneError(
                f"Accelerate cannot run recipe.zero={run.recipe.zero} on {run.problem.model.name}, "
                "since modules that it shards apart share a weight. Use recipe.zero=0."
            ) from error
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()
            has_set_tf32 = run.recipe.compile or run.problem.tf32 or run.problem.job.tf32 is False
            if has_set_tf32 and device.type == "cuda":  # the Trainer does so for the whole process
                torch.backends.fp32_precision = "none"  # type: ignore[attr-defined]
                torch.set_float32_matmul_precision(allowed_tf32)


def _attention_backend(run: Run) -> AbstractContextManager[object]:
    """Return the context in which the export asks a script to train, for cuDNN's attention."""
    if run.recipe.attention_kernel == "cudnn":
        return sdpa_kernel(SDPBackend.CUDNN_ATTENTION)
    return nullcontext()


def _variables(config: Mapping[str, Any], device: torch.device) -> dict[str, str]:
    """Return the variables in which `accelerate launch` would pass this config on."""
    variables = {"ACCELERATE_MIXED_PRECISION": config["mixed_precision"]}
    if config["distributed_type"] != "NO":
        variables |= {
            "RANK": dist.get_rank(),
            "WORLD_SIZE": dist.get_world_size(),
            "LOCAL_RANK": device.index or 0,
            # On a CPU, Accelerate would otherwise take each rank for a node, and use every core.
            "LOCAL_WORLD_SIZE": dist.get_world_size(),
            "OMP_NUM_THREADS": 1,
        }
    if device.type == "cpu":
        variables["ACCELERATE_TORCH_DEVICE"] = "cpu"
    elif not check_cuda_p2p_ib_support():
        variables |= {"NCCL_P2P_DISABLE": 1, "NCCL_IB_DISABLE": 1}
    if "fp8_config" in config:
        variables["ACCELERATE_FP8_BACKEND"] = config["fp8_config"]["backend"]
    switches = {
        "fsdp_config": "ACCELERATE_USE_FSDP",
        "parallelism_config": "ACCELERATE_USE_PARALLELISM_CONFIG",
    }
    for section, switch in switches.items():
        if section in config:
            variables[switch] = True
            variables |= {
                RENAMED.get(key, key.upper()): value for key, value in config[section].items()
            }
    return {
        name: str(value).lower() if isinstance(value, bool) else str(value)
        for name, value in variables.items()
    }


def parsed_arguments(
    kind: type, run: Run, device: torch.device, folder: str, own_flags: Mapping[str, object]
) -> Any:
    """Return the Trainer's arguments of this kind, parsed from the flags that an export writes."""
    flags = training_arguments(run.problem, run.recipe) | TRIAL_FLAGS | dict(own_flags)
    flags |= {"max_steps": run.steps, "output_dir": folder, "use_cpu": device.type == "cpu"}
    if device.type == "cpu":  # A trace stands in for a GPU, but the Trainer would refuse this.
        flags.pop("tf32", None)
    words = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
    parser = HfArgumentParser(kind)  # type: ignore[arg-type]
    [arguments] = parser.parse_args_into_dataclasses(words, look_for_args_file=False)
    arguments.liger_kernel_config = liger_config(run.recipe)
    if run.recipe.zero and device.type == "cpu":
        # FSDP2 runs on gloo, but Accelerate turns it into DDP unless it believes that it has GPUs.
        PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU
    return arguments

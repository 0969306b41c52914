"""Run a target's own parser on a CPU, in a process of its own.

python -m support.parsers TARGET LAUNCHES.json PARSED.json
"""

import argparse
import importlib
import json
import os
import sys
import traceback
import typing
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import typing_extensions
from torch.distributed.run import get_args_parser

from support import bridge
from support.target_warnings import collected_warnings
from support.torchtitan_0_4 import read_config


def without_a_gpu():
    """Stand in for the modules that the frameworks import, and that a CPU machine lacks."""
    for name in ("torch._inductor.compile_fx", "torchao"):  # they must see that there is no Triton
        importlib.import_module(name)
    for name in ("triton", "triton.language", "torch.utils.tensorboard"):
        sys.modules.setdefault(name, mock.MagicMock(__version__="3.5.0"))
    typing.override = typing_extensions.override  # Megatron is written for Python 3.12


def under_torchrun(launch):
    """Return the count of ranks, and the script's arguments."""
    given = get_args_parser().parse_args(launch["argv"][1:])
    return int(given.nnodes.split(":")[0]) * int(given.nproc_per_node), given.training_script_args


def fused_adam(master_weight_dtype, exp_avg_dtype, exp_avg_sq_dtype, use_decoupled_grad):
    """Stand in for Transformer Engine's FusedAdam, in whose signature Megatron looks for these."""


@contextmanager
def megatron_on_a_gpu(launch):
    """Stand in for the device and for Transformer Engine, which Megatron's checks ask about."""
    major = launch.get("capability", 9)
    device = SimpleNamespace(major=major, minor=0, name=launch.get("device_name", "NVIDIA H100"))
    permutes = ("fused_permute", "fused_permute_with_probs", "fused_unpermute")
    permutes += ("fused_sort_chunks_by_index", "fused_sort_chunks_by_index_with_probs")
    ranks, words = under_torchrun(launch)
    os.environ.update(WORLD_SIZE=str(ranks), RANK="0")
    with (
        mock.patch("megatron.training.arguments.get_device_arch_version", return_value=major),
        mock.patch("megatron.training.arguments.is_te_min_version", return_value=True),
        mock.patch(
            "megatron.core.transformer.transformer_config.is_te_min_version", return_value=True
        ),
        mock.patch("megatron.core.models.common.embeddings.rope_utils.fused_apply_rotary_pos_emb"),
        mock.patch.multiple(
            "megatron.core.transformer.moe.moe_utils", **dict.fromkeys(permutes, mock.DEFAULT)
        ),
        mock.patch.object(torch.cuda, "get_device_capability", return_value=(major, 0)),
        mock.patch.object(torch.cuda, "get_device_properties", return_value=device),
        mock.patch.dict(
            sys.modules, {"transformer_engine.pytorch.optimizers": mock.Mock(FusedAdam=fused_adam)}
        ),
    ):
        yield words


def transformer_config(config):
    """Return the fields of Megatron Core's config of a model, with its layout as counts."""
    layout = config.pipeline_model_parallel_layout
    layers = layout and [
        [sum(layer.name == "decoder" for layer in chunk) for chunk in stage]
        for stage in layout.layout
    ]
    return vars(config) | {"layout": layers, "activation": config.activation_func.__name__}


def megatron(launch):
    without_a_gpu()
    from megatron.training import arguments
    from megatron.training.argument_utils import (
        core_transformer_config_from_args,
        pretrain_cfg_container_from_args,
    )

    with (
        megatron_on_a_gpu(launch) as words,
        mock.patch.object(sys, "argv", ["pretrain_gpt.py", *words]),
        collected_warnings() as warned,
    ):
        args = arguments.validate_args(arguments.parse_args())
        config = core_transformer_config_from_args(args)
        container = pretrain_cfg_container_from_args(args)
        container.validate()
    found = vars(args) | transformer_config(config)
    container.optimizer.finalize_optimizer_config()
    sections = {name: vars(getattr(container, name)) for name in ("optimizer", "ddp")}
    return found | {
        "sections": sections | {"model": transformer_config(config)},
        "warnings": warned,
    }


def megatron_bridge(launch):
    without_a_gpu()
    bridge.import_bridge()
    script = get_args_parser().parse_args(launch["argv"][1:]).training_script
    with megatron_on_a_gpu(launch) as words, collected_warnings() as warned:
        config = bridge.validated_config(script, words)
    names = ("optimizer", "ddp", "train", "dataset", "dist", "rng", "logger")
    sections = {name: vars(getattr(config, name)) for name in names}
    return sections | {"model": transformer_config(config.model), "warnings": warned}


def torchtitan_0_4(launch):
    without_a_gpu()
    sys.modules.pop("tuned_recipe", None)
    with mock.patch.object(sys, "path", [launch["env"]["PYTHONPATH"], *sys.path]):
        return read_config(*under_torchrun(launch))


def torchtitan(launch):
    without_a_gpu()
    from torch.distributed.pipelining.schedules import get_schedule_class
    from torchtitan.components.quantization import float8, mx, nvfp4
    from torchtitan.config import ConfigManager
    from torchtitan.distributed import ParallelDims
    from torchtitan.models.common import Linear, RMSNorm, VarlenAttention
    from torchtitan.models.common.token_dispatcher import LocalTokenDispatcher

    ranks, words = under_torchrun(launch)
    sys.modules.pop("tuned_recipe", None)
    for module in (float8, mx, nvfp4):
        module.has_cuda_capability = lambda *_: True
    with (
        mock.patch.object(sys, "path", [launch["env"]["PYTHONPATH"], *sys.path]),
        collected_warnings() as warned,
    ):
        config = ConfigManager().parse_args(words)
    dims, model = ParallelDims.from_config(config.parallelism, ranks), config.model_spec.model
    linears = {
        name: type(linear).__qualname__ for name, linear, *_ in model.traverse(Linear.Config)
    }
    model.update_from_config(config=config)
    dispatchers = {
        type(part).__qualname__ for _, part, *_ in model.traverse(LocalTokenDispatcher.Config)
    }
    needs_deep_ep = any("EPTokenDispatcher" in name for name in dispatchers)  # it is for GPUs
    parameters = None
    is_quantised = any("8" in kind or "FP4" in kind for kind in linears.values())
    if not is_quantised and not needs_deep_ep:
        with torch.device("meta"):
            parameters = sum(weight.numel() for weight in model.build().parameters())
    return {
        **{key: value for key, value in config.to_dict().items() if key != "model_spec"},
        "dims": {
            name: getattr(dims, name)
            for name in ("dp_replicate", "dp_shard", "tp", "cp", "pp", "ep")
        },
        "schedule": get_schedule_class(config.parallelism.pipeline_parallel_schedule).__name__,
        "recompute": type(config.activation_checkpoint).__qualname__,
        "loss": type(config.loss).__qualname__,
        "linears": linears,
        "dispatchers": dispatchers,
        "is_varlen": any(model.traverse(VarlenAttention.Config)),
        "parameters": parameters,
        "norm_eps": list({norm.eps for _, norm, *_ in model.traverse(RMSNorm.Config)}),
        "rope_theta": model.layers[-1].attention.rope.theta,
        "warnings": warned,
    }


def torchtitan_config(launch):
    """Return the config as a command's stack gets it, with the parameters of its model."""
    without_a_gpu()
    from torchtitan.components.quantization import float8, mx, nvfp4
    from torchtitan.config import ConfigManager

    from autotune.inputs.commands.torchtitan.probe import as_data

    for module in (float8, mx, nvfp4):
        module.has_cuda_capability = lambda *_: True
    config = ConfigManager().parse_args(under_torchrun(launch)[1])
    tree = as_data(config)
    with torch.device("meta"):
        weights = config.model_spec.model.build().parameters()
        return {"tree": tree, "parameters": sum(weight.numel() for weight in weights)}


def torchtitan_log(launch):
    """Return the config as a command's stack gets it, with what a training logs of it."""
    without_a_gpu()
    from torchtitan.config import ConfigManager
    from torchtitan.distributed import ParallelDims
    from torchtitan.tools.logging import logger

    found = torchtitan_config(launch)
    ranks, words = under_torchrun(launch)
    with mock.patch.object(logger, "info") as info:
        config = ConfigManager().parse_args(words)
        config.maybe_log()
        dist.init_process_group("fake", rank=0, world_size=ranks)
        try:
            with mock.patch("torchtitan.distributed.parallel_dims.device_type", "cpu"):
                ParallelDims.from_config(config.parallelism, ranks).build_mesh()
        finally:
            dist.destroy_process_group()
    return found | {"log": [call.args[0] for call in info.call_args_list]}


def deepspeed(launch):
    import deepspeed
    from deepspeed.runtime.config import DeepSpeedConfig

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it would start a C++ build
    _, words = under_torchrun(launch)
    given = deepspeed.add_config_arguments(argparse.ArgumentParser()).parse_args(words)
    os.environ["LOCAL_RANK"] = "0"
    dist.init_process_group("fake", rank=0, world_size=launch["dp"])
    try:
        deepspeed.comm.init_distributed("gloo", dist_init_required=False)
        config = DeepSpeedConfig(given.deepspeed_config)
        document = json.loads(Path(given.deepspeed_config).read_text())
        # An offloaded optimizer needs a C++ build, and fp16 needs a GPU.
        if not config.zero_config.offload_optimizer and not config.float16_config.enabled:
            document["optimizer"]["params"]["torch_adam"] = True
            document["zero_optimization"] |= {"overlap_comm": False, "reduce_bucket_size": 1024}
            # ZeRO++ needs real nodes, and a quantiser that is built for a GPU.
            for key in ("hpz_partition_size", "quantized_weights", "quantized_gradients"):
                document["zero_optimization"].pop(f"zero_{key}", None)
            document["communication_data_type"] = document["data_types"]["grad_accum_dtype"]
            if config.zero_config.offload_param:  # pinning and NVMe need a C++ build too
                document["zero_optimization"]["offload_param"] = {"device": "cpu"}
            model = torch.nn.Linear(64, 64)
            deepspeed.utils.groups._WORLD_GROUP = None  # it would be the last case's
            deepspeed.initialize(model=model, model_parameters=model.parameters(), config=document)
    finally:
        dist.destroy_process_group()
    return vars(config) | {
        "zero": config.zero_config.model_dump(mode="json"),
        "bf16": config.bfloat16_config.enabled,
        "fp16": config.float16_config.enabled,
        "cpu_checkpointing": config.activation_checkpointing_config.cpu_checkpointing,
    }


def under_accelerate(launch):
    """Return what Accelerate's launcher finds, and the script's words."""
    from accelerate import FullyShardedDataParallelPlugin
    from accelerate.commands.launch import _validate_launch_command, launch_command_parser
    from accelerate.utils import launch as launching

    given, *_ = _validate_launch_command(launch_command_parser().parse_args(launch["argv"][2:]))
    with mock.patch.object(launching, "is_port_in_use", return_value=False):
        environment = launching.prepare_multi_gpu_env(given)
    found = {"launcher": vars(given), "env": environment}
    if environment.get("FSDP_VERSION") == "1":
        # The two that are turned off would need a GPU.
        on_a_cpu = {"FSDP_SYNC_MODULE_STATES": "false", "FSDP_CPU_RAM_EFFICIENT_LOADING": "false"}
        with mock.patch.dict(os.environ, environment | on_a_cpu):
            found["fsdp1_strategy"] = FullyShardedDataParallelPlugin().sharding_strategy.name
    return found, given.training_script_args


def with_deepspeed(launch):
    """Return what DeepSpeed finds once the Trainer has checked its config, and the other words."""
    from deepspeed.runtime.zero.config import get_zero_config
    from transformers import HfArgumentParser, TrainingArguments
    from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

    _, [flag, path, *words] = under_torchrun(launch)
    assert flag == "--deepspeed"
    parser = HfArgumentParser(TrainingArguments)
    [arguments] = parser.parse_args_into_dataclasses([*words, "--use_cpu"])
    config = HfTrainerDeepSpeedConfig(path)
    with mock.patch.object(TrainingArguments, "world_size", launch["dp"]):
        config.trainer_config_process(arguments)
    assert not config.mismatches, config.mismatches
    zero = get_zero_config(config.config).model_dump(mode="json")
    return {"deepspeed": config.config, "zero": zero}, words


def transformers(launch):
    from peft import LoraConfig
    from transformers import BitsAndBytesConfig, HfArgumentParser, TrainingArguments
    from trl import ModelConfig, SFTConfig, TrlParser

    read = with_deepspeed if "--deepspeed" in launch["argv"] else under_accelerate
    found, words = read(launch)
    folder, words = Path(launch["folder"]), [*words, "--use_cpu"]
    [training] = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(words)
    model, sft = TrlParser((ModelConfig, SFTConfig)).parse_args_and_config(
        [*words, "--config", f"{folder}/trl.yaml"]
    )
    found |= {
        "training": training.to_dict(),
        "trl": vars(model) | sft.to_dict(),
        "model": json.loads((folder / "model.json").read_text()),
    }
    for name, kind in {"peft": LoraConfig, "nf4": BitsAndBytesConfig}.items():
        path = folder / f"{name}.json"
        if path.exists():
            found[name] = kind(**json.loads(path.read_text())).to_dict()
    return found


PARSERS = {
    parse.__name__: parse
    for parse in (megatron, torchtitan, torchtitan_config, torchtitan_log, deepspeed, transformers)
} | {"megatron-bridge": megatron_bridge, "torchtitan-0.4": torchtitan_0_4}


def outcome_of(parse, launch):
    """Return what the parser finds in the launch's environment, or else its error."""
    environment = {key: value for key, value in launch["env"].items() if key != "PATH"}
    with mock.patch.dict(os.environ, environment):
        try:
            return parse(launch)
        except (Exception, SystemExit):
            return {"error": traceback.format_exc(limit=-2)}


def as_json_value(value):
    return sorted(value) if isinstance(value, set) else str(value)


if __name__ == "__main__":
    target, launches_path, parsed_path = sys.argv[1:]
    launches = json.loads(Path(launches_path).read_text())
    outcomes = [outcome_of(PARSERS[target], launch) for launch in launches]
    Path(parsed_path).write_text(json.dumps(outcomes, default=as_json_value))

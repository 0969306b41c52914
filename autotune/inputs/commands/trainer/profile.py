"""Describe the software of a Trainer's command, as the `framework` section and keys of the job."""

from collections.abc import Mapping
from typing import Any

from autotune.frameworks.deepspeed.sizes import read_sizes
from autotune.frameworks.transformers.keys import TRL
from autotune.frameworks.transformers.settings import (
    UNFUSED_ADAMW,
    has_master_weights,
    named_fields,
)
from autotune.inputs.commands.workload import framework_section
from autotune.schema.recipe import Choice
from autotune.schema.reports import Setup, ShardingLibrary

# Labels leave these out where they are as the command has them.
USUAL_FIELDS = (
    *("sharding_backend", "sync_each_batch", "sharded_loading", "dp_overlap"),
    *("expert_kernel", "loss_kernel", "fused_loss"),
)


def command_profile(
    setup: Setup,
    model: dict[str, Any] | None,
    baseline: Mapping[str, Choice],
    choices: Mapping[str, list[Choice] | None],
    library: ShardingLibrary,
) -> dict[str, Any]:
    """Return the tool's profile, with what this command has and can be edited to.

    `library` is the one that shards the command, or that would if it were sharded.
    """
    settings = setup.settings
    assert settings is not None, "only for the Trainer"
    section: dict[str, Any] = framework_section(model) | {
        # The profile's name is part of a stored sweep's identity.
        "extends": "transformers" if setup.is_of_earlier_release else setup.tool,
        "choices": _legal_values(baseline, choices),
        "needs": _needs(setup, baseline, choices, library),
        "usual": _usual(setup, baseline, library) | named_fields(settings),
        "fused_optimizer": settings.optim != UNFUSED_ADAMW,
        "fused_elementwise": settings.use_liger_kernel,
    }
    if setup.is_of_earlier_release:
        section["version"] = None  # Its saved config is known by that, however often it resumes.
    elif setup.tool_version:
        section["version"] = f"version {setup.tool_version}"
    if library != "none":
        section |= {"sharding": library, "rl_sharding": library}
    if library == "deepspeed":
        section |= read_sizes(settings.deepspeed_sizes)
    return section


def gains_master_weights(
    setup: Setup, baseline: Mapping[str, Choice], library: ShardingLibrary
) -> bool:
    """Return whether an fp32 copy of the weights comes with sharding, so that it follows `zero`."""
    return not baseline["master_weights"] and has_master_weights(setup, library)


def job_keys(setup: Setup) -> dict[str, bool]:
    """Return the keys of the job that the Trainer's settings decide. The rest are the profile's."""
    settings = setup.settings
    assert settings is not None, "only for the Trainer"
    if setup.is_of_earlier_release:
        return {}
    keys = {"group_by_length": True} if settings.group_by_length else {}
    if settings.tf32 is not None:
        keys["tf32"] = settings.tf32
    if settings.kbit_upcast is not None and setup.adapter == "qlora":
        keys["kbit_upcast"] = settings.kbit_upcast
    # TRL would load the same dtype under any adapter. The other tools choose it by the adapter.
    if settings.has_fp32_base and (setup.tool == TRL.name or setup.adapter in ("lora", "dora")):
        keys["fp32_frozen_weights"] = True
    return keys


def fp32_notes(setup: Setup) -> list[str]:
    """Return a note if TRL's default dtype doubles the frozen weights."""
    settings = setup.settings
    assert settings is not None, "only for the Trainer"
    is_doubled = setup.adapter in ("lora", "dora") and settings.has_fp32_base
    is_avoidable = settings.precision != "fp32" and settings.library != "deepspeed"
    if not (is_doubled and is_avoidable and setup.tool == TRL.name):
        return []
    dtype = "float16" if settings.precision == "fp16" else "bfloat16"
    return [f"TRL loads the frozen weights in fp32 here. Set dtype: {dtype} to halve their memory."]


def _usual(
    setup: Setup, baseline: Mapping[str, Choice], library: ShardingLibrary
) -> dict[str, Choice]:
    """Return the values that a recipe has in the fields that are not searched."""
    usual: dict[str, Choice] = {
        "sync_each_batch": True,
        "master_weights": not gains_master_weights(setup, baseline, library),
    }
    if setup.ranks is None and setup.settings and setup.settings.library == "none":
        usual["zero"] = 0  # It takes all the devices that there are, which may be one.
    if baseline.get("sharding_backend") == "deepspeed":
        usual["grad_dtype"] = baseline.get("grad_dtype", baseline["precision"])
    return usual | {field: baseline[field] for field in USUAL_FIELDS if field in baseline}


def _legal_values(
    baseline: Mapping[str, Choice], choices: Mapping[str, list[Choice] | None]
) -> dict[str, list[Choice]]:
    """Return what can be searched, and the user's own values, which are always legal."""
    legal = {name: [*values, baseline[name]] for name, values in choices.items() if values}
    legal |= {name: [baseline[name]] for name in ("tp", "cp", "optimizer")}
    legal["master_weights"] = [True, baseline["master_weights"]]
    return legal


def _needs(
    setup: Setup,
    baseline: Mapping[str, Choice],
    choices: Mapping[str, list[Choice] | None],
    library: ShardingLibrary,
) -> dict[str, dict[str, list[Choice]]]:
    when_sharded: list[Choice] = [True, baseline["master_weights"]]
    if gains_master_weights(setup, baseline, library):
        when_sharded = [True]
    needs: dict[str, dict[str, list[Choice]]] = {"zero": {"master_weights": when_sharded}}
    if "offload" in choices and "parameters" in (*(choices["offload"] or ()), baseline["offload"]):
        needs["offload"] = {"zero": [1, 2, 3]}
    return needs

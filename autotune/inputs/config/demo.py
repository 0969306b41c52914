"""What is tuned when neither a model nor a cluster is named: a model that suits the GPUs, or the CPU demo."""

from dataclasses import replace
from pathlib import Path

from autotune.inputs.config.clusters import build_cluster
from autotune.inputs.config.compose import Composed, compose_config
from autotune.inputs.config.models import build_model
from autotune.inputs.config.overrides import Overrides
from autotune.inputs.config.presets import Presets, find_presets
from autotune.inputs.config.spelling import squashed
from autotune.inputs.config.typed import build
from autotune.inputs.files import exists, read_mapping, user_path
from autotune.inputs.machine.local import Local
from autotune.schema.cluster import Cluster
from autotune.schema.model import Model
from autotune.schema.request import RaySettings
from autotune.schema.result import CONFIG
from autotune.schema.units import GIB

CPU_DEMO, GPU_DEMO = "demo", "gpu-demo"
GPU_DEMO_MODELS = (
    "llama3-8b",
    "instella-3b",
    "llama3.2-1b",
    "qwen3-0.6b",
    "smollm2-135m",
)  # the largest first

# Round figures, since they only choose among those models.
TOKENS_PER_DEVICE = 8 * 2048  # of a step of the GPU demo
STATE_BYTES_PER_PARAMETER = 18  # fp32 weights, gradients and Adam's two moments, and a 16-bit copy
MOST_STATE_SHARE = 0.65  # of the devices' memory. The rest is for activations
LONGEST_STEP_S = 3
SENT_BYTES_PER_PARAMETER = (
    24  # in a step whose few micro-batches each gather weights and reduce gradients
)
MFU = 0.4
UNKNOWN_TFLOPS_PER_GIB = 3  # of a GPU that the catalogue lacks
UNKNOWN_LINK_GB_PER_S = 16


def compose_with_demo(
    overrides: Overrides,
    presets: Presets,
    config_dir: Path | None,
    local: Local,
    *,
    for_sweep: bool = False,
) -> Composed:
    """Compose the config, with a demo in place of a problem that the user has not stated."""
    if for_sweep and _asks_for_the_cpu_demo(overrides, presets):
        return compose_config(_with_groups(overrides, experiment=CPU_DEMO), presets, config_dir)
    if _states_a_problem(overrides) or "cluster" in overrides.groups:
        return compose_config(overrides, presets, config_dir)
    cpu_demo = compose_config(_with_groups(overrides, experiment=CPU_DEMO), presets, config_dir)
    node = local.node(build(RaySettings, "ray", cpu_demo.config["ray"]))
    if not node.gpus or str(overrides.values.get("cluster.platform")).lower() == "cpu":
        return replace(cpu_demo, notes=[*cpu_demo.notes, *local.notes])

    on_gpus = _with_groups(overrides, experiment=GPU_DEMO)
    composed = compose_config(on_gpus, presets, config_dir)
    if _sets_any(overrides, "model."):  # those keys change the default model, as they do anywhere
        return composed
    cluster, _ = build_cluster(composed.config["cluster"], presets, here=False, node=node)
    model = suited_model(cluster)
    composed = compose_config(_with_groups(on_gpus, model=model), presets, config_dir)
    note = (
        f"No model is named, so this takes model={model}, which suits {cluster.label} of "
        f"{cluster.memory_bytes / GIB:.0f} GiB, with job.seq_len={composed.config['job']['seq_len']}. "
        "Name your own with model=, or use cluster=cpu for the CPU demo."
    )
    return replace(composed, notes=[note, *composed.notes])


def suited_model(cluster: Cluster) -> str:
    """The largest model whose sharded state leaves room for activations, and whose steps are short."""
    built_in = find_presets()["model"]
    for name in GPU_DEMO_MODELS:
        model = build_model(read_mapping(built_in[name].path))
        state_bytes = STATE_BYTES_PER_PARAMETER * model.parameters / cluster.devices
        if (
            state_bytes <= MOST_STATE_SHARE * cluster.memory_bytes
            and _rough_step_s(model, cluster) <= LONGEST_STEP_S
        ):
            return name
    return GPU_DEMO_MODELS[-1]


def _rough_step_s(model: Model, cluster: Cluster) -> float:
    """It leaves calibrated rates aside, so that the same command poses the same problem before and after a sweep."""
    tflops = cluster.bf16_tflops or UNKNOWN_TFLOPS_PER_GIB * cluster.memory_bytes / GIB
    compute_s = 6 * model.parameters * TOKENS_PER_DEVICE / (MFU * tflops * 1e12)
    if cluster.devices == 1:
        return compute_s
    link_bytes_per_s = (cluster.link_gb_per_s or UNKNOWN_LINK_GB_PER_S) * 1e9
    return compute_s + SENT_BYTES_PER_PARAMETER * model.parameters / link_bytes_per_s


def _states_a_problem(overrides: Overrides) -> bool:
    has_a_command = overrides.groups.get("trainer") == "command" or overrides.values.get(
        "trainer.command"
    )
    return bool(
        overrides.saved or overrides.groups.keys() & {"model", "experiment"} or has_a_command
    )


def _asks_for_the_cpu_demo(overrides: Overrides, presets: Presets) -> bool:
    """cluster=cpu does, unless the user sizes the problem: that might not fit in the demo's little memory."""
    if _states_a_problem(overrides) or squashed(overrides.groups.get("cluster", "")) != "cpu":
        return False
    if _sets_any(overrides, "model.", "job.", "cluster.", "recipe.", "baseline"):
        return False
    # An earlier release began this command's sweep with all the machine's memory, and that sweep must resume.
    stored = user_path(str(overrides.values.get("out"))) / CONFIG
    if exists(stored):
        demo = read_mapping(presets["experiment"][CPU_DEMO].path)
        cluster = read_mapping(stored).get("cluster")
        return isinstance(cluster, dict) and cluster.get("memory") == demo["cluster"]["memory"]
    return True


def _sets_any(overrides: Overrides, *prefixes: str) -> bool:
    return any(key.startswith(prefixes) for key in overrides.values)


def _with_groups(overrides: Overrides, **groups: str) -> Overrides:
    return replace(overrides, groups=overrides.groups | groups)

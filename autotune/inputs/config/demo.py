"""Choose what to tune when the user names neither a model nor a cluster.

A machine with GPUs gets a model that suits them, and any other machine gets the CPU demo.
"""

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
from autotune.inputs.machine.local import NodeFinder
from autotune.schema.cluster import Cluster
from autotune.schema.model import Model
from autotune.schema.request import RaySettings
from autotune.schema.sweep_files import CONFIG
from autotune.schema.units import GIB

CPU_DEMO = "demo"
GPU_DEMO = "gpu-demo"
# The largest comes first.
GPU_DEMO_MODELS = ("llama3-8b", "instella-3b", "llama3.2-1b", "qwen3-0.6b", "smollm2-135m")

# These are round figures, since they only choose among those models.
TOKENS_PER_DEVICE = 8 * 2048  # in a step of the GPU demo
STATE_BYTES_PER_PARAMETER = 18  # fp32 weights, gradients and Adam's two moments, and a 16-bit copy
MAX_STATE_SHARE = 0.65  # of the devices' memory; the rest is for activations
MAX_STEP_S = 3
SENT_BYTES_PER_PARAMETER = 24  # a step's few micro-batches each gather weights and reduce gradients
MFU = 0.4
# These stand in for the rates of a GPU that the catalogue lacks.
ASSUMED_TFLOPS_PER_GIB = 3
ASSUMED_LINK_GB_PER_S = 16


def compose_with_demo(
    overrides: Overrides,
    presets: Presets,
    config_dir: Path | None,
    node_finder: NodeFinder,
    *,
    for_sweep: bool = False,
) -> Composed:
    """Return the composed config, with a demo in place of a problem that is not stated."""

    def compose(**groups: str) -> Composed:
        with_groups = replace(overrides, groups=overrides.groups | groups)
        return compose_config(with_groups, presets, config_dir)

    if for_sweep and _asks_for_the_cpu_demo(overrides, presets):
        return compose(experiment=CPU_DEMO)
    if _states_a_problem(overrides) or "cluster" in overrides.groups:
        return compose()

    cpu_demo = compose(experiment=CPU_DEMO)
    node = node_finder.node(build(RaySettings, "ray", cpu_demo.config["ray"]))
    if not node.gpus or str(overrides.values.get("cluster.platform")).lower() == "cpu":
        return replace(cpu_demo, notes=[*cpu_demo.notes, *node_finder.notes])

    gpu_demo = compose(experiment=GPU_DEMO)
    if overrides.sets_any("model."):  # those keys change the default model, as they do anywhere
        return gpu_demo
    cluster, _ = build_cluster(gpu_demo.config["cluster"], presets, here=False, node=node)
    model = suited_model(cluster)
    gpu_demo = compose(experiment=GPU_DEMO, model=model)
    note = (
        f"No model is named, so this takes model={model}, which suits {cluster.label} of "
        f"{cluster.memory_bytes / GIB:.0f} GiB, with "
        f"job.seq_len={gpu_demo.config['job']['seq_len']}. "
        "Name your own with model=, or use cluster=cpu for the CPU demo."
    )
    return replace(gpu_demo, notes=[note, *gpu_demo.notes])


def suited_model(cluster: Cluster) -> str:
    """Return the largest demo model that leaves memory for activations and has short steps."""
    built_in = find_presets()["model"]
    for name in GPU_DEMO_MODELS:
        model = build_model(read_mapping(built_in[name].path))
        sharded_state_bytes = STATE_BYTES_PER_PARAMETER * model.parameters / cluster.devices
        fits = sharded_state_bytes <= MAX_STATE_SHARE * cluster.memory_bytes
        if fits and _rough_step_s(model, cluster) <= MAX_STEP_S:
            return name
    return GPU_DEMO_MODELS[-1]


def _rough_step_s(model: Model, cluster: Cluster) -> float:
    # Calibrated rates are not read, so that a command picks the same model before and after them.
    tflops = cluster.bf16_tflops or ASSUMED_TFLOPS_PER_GIB * cluster.memory_bytes / GIB
    compute_s = 6 * model.parameters * TOKENS_PER_DEVICE / (MFU * tflops * 1e12)
    if cluster.devices == 1:
        return compute_s
    link_bytes_per_s = (cluster.link_gb_per_s or ASSUMED_LINK_GB_PER_S) * 1e9
    return compute_s + SENT_BYTES_PER_PARAMETER * model.parameters / link_bytes_per_s


def _states_a_problem(overrides: Overrides) -> bool:
    if overrides.saved or "model" in overrides.groups or "experiment" in overrides.groups:
        return True
    if overrides.groups.get("trainer") == "command":
        return True
    return bool(overrides.values.get("trainer.command"))


def _asks_for_the_cpu_demo(overrides: Overrides, presets: Presets) -> bool:
    """Return whether the user says cluster=cpu, and nothing about the problem."""
    if _states_a_problem(overrides) or squashed(overrides.groups.get("cluster", "")) != "cpu":
        return False
    # A problem that the user has sized might not fit in the demo's little memory.
    if overrides.sets_any("model.", "job.", "cluster.", "recipe.", "baseline"):
        return False
    stored_config = user_path(str(overrides.values.get("out"))) / CONFIG
    if not exists(stored_config):
        return True
    # An earlier release gave this command's sweep all the machine's memory, and it must resume.
    demo = read_mapping(presets["experiment"][CPU_DEMO].path)
    cluster = read_mapping(stored_config).get("cluster")
    return isinstance(cluster, dict) and cluster.get("memory") == demo["cluster"]["memory"]

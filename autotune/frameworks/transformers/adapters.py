"""Find PEFT's names for the matrices that a job adapts."""

from autotune.schema.adapters import TARGET_ALIASES, adapted, target_name, targets_beyond_default
from autotune.schema.layer_pattern import MAMBA
from autotune.schema.model import Model
from autotune.schema.problem import Problem
from autotune.workload.blocks.experts import EXPERTS_PATH

# These are the modules that hold each of our matrices in one class or another. PEFT passes over a
# name that a model lacks.
MODULES = {ours: (theirs,) for theirs, ours in TARGET_ALIASES.items()} | {
    "query_latent": ("q_a_proj",),
    "key_value_latent": ("kv_a_proj_with_mqa",),
    "rope_key": ("kv_a_proj_with_mqa",),
    "key_value": ("kv_b_proj",),
    "index_query": ("wq_b",),
    "index_key": ("wk",),
    "index_weights": ("weights_proj",),
    "in_proj_qkvz": ("in_proj_qkvz", "in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_ba", "in_proj_b", "in_proj_a"),
    "in_proj": ("in_proj",),
    "out_proj": ("out_proj",),
}


def named_targets(problem: Problem) -> list[str]:
    """Return the adapted matrices if PEFT must be given their names, or else an empty list.

    Its "all-linear" needs no names, but does not reach experts.
    """
    model, job = problem.model, problem.job
    if job.adapter == "none" or not (job.lora_targets or model.experts or model.has(MAMBA)):
        return []
    return list(dict.fromkeys(map(target_name, adapted(problem.workload.stack, job))))


def modules_of(model: Model, target: str) -> list[str]:
    """Return the names of the model's modules that hold this matrix, if any are known."""
    names = list(MODULES.get(target, ()))
    if target == "query" and model.q_lora_rank:
        names = ["q_b_proj"]
    if model.profiled is None:
        return [] if model.learned_positions else names  # GPT-2 fuses its projections
    linears = {
        path.rpartition(".")[2] for block in model.profiled.blocks for path in block["linears"]
    }
    return [name for name in dict.fromkeys([*names, target]) if name in linears]


def targets_unknown_to_peft(problem: Problem) -> list[str]:
    """Return the job's targets that PEFT cannot be told to adapt."""
    model = problem.model
    # TRL refuses an adapter on the head. In an MoE model, PEFT takes an MLP's names for experts.
    refused = set(targets_beyond_default(problem.workload.stack, problem.job))
    if model.has(MAMBA):
        refused.add("out_proj")  # Mamba's kernel reads its weight, and would miss the adapter.

    def is_known(target: str) -> bool:
        if target == EXPERTS_PATH:
            return model.gated_mlp and not model.learned_positions
        return target not in refused and bool(modules_of(model, target))

    return [target for target in named_targets(problem) if not is_known(target)]

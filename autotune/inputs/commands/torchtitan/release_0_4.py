"""Read a config of torchtitan 0.4 in the terms of 0.3, and edit it from a module that wraps it.

Release 0.4 takes no dotted flags, and it builds the layout into the model's config.
"""

import math
import re
from typing import Any

from autotune.frameworks.source import Code
from autotune.frameworks.torchtitan import keys
from autotune.frameworks.torchtitan.release_0_4 import RECOMPUTE
from autotune.inputs.commands.draft import Draft
from autotune.inputs.commands.torchtitan.config import TitanConfig, flattened
from autotune.inputs.commands.torchtitan.model import Tree, parts_of
from autotune.inputs.commands.torchtitan.probe import TYPE
from autotune.inputs.commands.torchtitan.recipe import IMPLEMENTATION, IMPLEMENTATIONS
from autotune.inputs.commands.torchtitan.wrapper import Wrapper
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe

SEQ_LEN = "training.max_context_length"
MICRO_BATCH_TOKENS = "training.num_tokens_per_microbatch_per_dp_rank"
STEP_TOKENS = "training.num_tokens_per_train_step"
PIPELINE_MICRO_BATCHES = "parallelism.num_pp_microbatches"
MODULES_BY_CHUNK = "parallelism.pipeline_parallel_module_fqns_per_model_part"
DOCUMENTS = "dataloader.max_num_documents"
DISPATCHER_CAPACITY = "token_dispatcher.num_max_tokens_per_rank"  # in each layer of the model
REMAT = "activation_remat"
DEFAULT_REMAT = "DefaultActivationRematConfig"
FIELDS_BY_KEY = {
    **dict.fromkeys((MICRO_BATCH_TOKENS, STEP_TOKENS), ("micro_batch",)),
    **dict.fromkeys((PIPELINE_MICRO_BATCHES, DOCUMENTS, DISPATCHER_CAPACITY), ("micro_batch",)),
    REMAT: ("recompute",),
}
EDITABLE = frozenset({"micro_batch", "recompute", "zero", "shard_group"})
NOT_EDITABLE = (
    "Only the micro-batch, recompute and sharding are searched, since torchtitan 0.4 builds the "
    "rest into each layer's config. For another layout, use `autotune export --to torchtitan`."
)
UNSET_IN_TRIALS = {"checkpointer": None, "validator": None, "create_seed_checkpoint": False}
# These are read under other names, or hardly bear on what a step costs.
UNDERSTOOD = re.compile(
    "|".join(map(re.escape, (SEQ_LEN, MODULES_BY_CHUNK, *FIELDS_BY_KEY)))
    + r"""
    | (checkpointer|activation_remat|optim\.lr_scheduler)\..* | optim\.(max_norm|optimizer\..*)
    | dataloader\.(shuffle|repeat|seed) | debug\.distinct_seed_mesh_axes
    """,
    re.VERBOSE,
)

SET_CAPACITY = """\
    from torchtitan.models.common.moe.token_dispatcher import LocalTokenDispatcher

    for _, dispatcher, *_ in config.model.traverse(LocalTokenDispatcher.Config):
        if hasattr(dispatcher, "num_max_tokens_per_rank"):
            dispatcher.num_max_tokens_per_rank = {}
"""


def is_release_0_4(tree: Tree) -> bool:
    """Return whether the tree is of a config of torchtitan 0.4."""
    return "max_context_length" in (tree.get("training") or {})


class WrappedConfig(TitanConfig):
    """This is a config of 0.4. It has its own keys, and those of 0.3 that are read."""

    def __init__(self, tree: Tree, wrapper: Wrapper) -> None:
        self._wrapper = wrapper
        sections = {name: section for name, section in tree.items() if name != "model"}
        values = dict(flattened(sections))
        values |= {**_batches(values), **_techniques(tree), **_optimizer(values)}
        values[keys.MODULES_BY_CHUNK] = values.get(MODULES_BY_CHUNK)
        values[REMAT] = (tree.get(REMAT) or {}).get(TYPE)
        values[DISPATCHER_CAPACITY] = max(
            part.get("num_max_tokens_per_rank") or 0 for part in parts_of(tree["model"])
        )
        changed = flattened(sections, only_changed=True)
        super().__init__(
            values, {key: value for key, value in changed if not UNDERSTOOD.fullmatch(key)}
        )
        self.tree = sections | {"model_spec": _model_spec(tree["model"], wrapper.function)}
        """The tree, with the model as 0.3 has it."""

    def set(self, draft: Draft, key: str, value: object) -> str:
        lines = f"    config.{key} = {value!r}\n"
        if key == DISPATCHER_CAPACITY:
            lines = SET_CAPACITY.format(value)
        return self._wrapper.add(draft, lines)

    def isolate(self, draft: Draft, scratch: str) -> None:
        """Keep a trial from saving, resuming and evaluating."""
        for key, value in UNSET_IN_TRIALS.items():
            self.set(draft, key, value)
        draft.set_flag("--resume-step", None)
        draft.set_flag("--output-dir", scratch)

    def wanted_values(self, problem: Problem, recipe: Recipe) -> dict[str, object]:
        """Return the keys for the recipe's micro-batch and recompute."""
        tokens = recipe.micro_batch * problem.job.seq_len
        values: dict[str, object] = {
            MICRO_BATCH_TOKENS: tokens,
            REMAT: Code(RECOMPUTE[recipe.recompute]),
        }
        if recipe.pp > 1:
            values[PIPELINE_MICRO_BATCHES] = problem.accumulation_steps(recipe)
        else:
            values[STEP_TOKENS] = problem.job.global_batch * problem.job.seq_len
        # The loader pads a micro-batch that has reached its most documents, and DeepEP and HybridEP
        # refuse more tokens than their buffers were made for.
        for key in filter(self.get, (DOCUMENTS, DISPATCHER_CAPACITY)):
            values[key] = math.ceil(self.get(key) * tokens / self.get(MICRO_BATCH_TOKENS))
        return values


def _batches(values: dict[str, Any]) -> dict[str, Any]:
    """Return the batches in sequences. Release 0.4 counts them in tokens."""
    seq_len = values[SEQ_LEN]
    for key in (MICRO_BATCH_TOKENS, STEP_TOKENS):
        if values[key] > 0 and values[key] % seq_len:
            raise BadInput(
                f"torchtitan's {key} is {values[key]}, but the estimates count whole sequences. "
                f"Make it a multiple of {SEQ_LEN}, which is {seq_len}."
            )
    micro_batch = values[MICRO_BATCH_TOKENS] // seq_len
    loaded_at_once = values[PIPELINE_MICRO_BATCHES] if values[keys.KEYS["pp"]] > 1 else 1
    return {
        "training.seq_len": seq_len,
        keys.PIPELINE_MICRO_BATCH: micro_batch,
        keys.LOCAL_BATCH: micro_batch * loaded_at_once,
        keys.GLOBAL_BATCH: values[STEP_TOKENS] // seq_len,
    }


def _techniques(tree: Tree) -> dict[str, Any]:
    remat, model = tree.get(REMAT), tree["model"]
    if not remat or remat[TYPE] == DEFAULT_REMAT:  # The default saves nearly everything.
        recompute = "none"
    else:
        recompute = "selective" if remat["save_regions"] else "full"
    types = (part.get(TYPE, "") for part in parts_of(model))
    return {
        keys.RECOMPUTE_MODE: recompute,
        keys.KEYS["compile"]: bool(model.get("local_compile_regions")),
        keys.KEYS["tp_overlap"]: any(name.startswith("AsyncColumnParallel") for name in types),
    }


def _optimizer(values: dict[str, Any]) -> dict[str, Any]:
    optimizers = values.get("optim.optimizer.optimizers") or [{}]
    last = optimizers[-1]  # It takes the parameters that no other's pattern matches.
    state_dtype = "bf16" if last.get("moment_dtype") == "bfloat16" else "fp32"
    return {
        "optimizer.name": " ".join(optimizer.get(TYPE, "") for optimizer in optimizers),
        "optimizer.lr": last.get("lr"),
        "optimizer.eps": last.get("eps"),
        "training.max_norm": values["optim.max_norm"],
        IMPLEMENTATION: IMPLEMENTATIONS[state_dtype],
    }


def _model_spec(model: Tree, function: str) -> Tree:
    family = model[TYPE].removesuffix(".Config").removesuffix("Model")
    layers = [_layer(layer) for layer in model.get("layers") or ()]
    return {"name": family, "flavor": function, "model": model | {"layers": layers}}


def _layer(layer: Tree) -> Tree:
    """Return a layer as 0.3 has it, with its experts apart from a dense MLP."""
    moe = layer.get("feed_forward") or {}
    try:
        experts, router = moe["routed_experts"], moe["router"]
        experts = experts | {"inner_experts": {"hidden_dim": experts["w2"]["in_features"]}}
        score = router["score_func"][TYPE].removesuffix(".Config").lower()
    except (KeyError, TypeError):  # It is dense, or of a kind that is not known.
        return layer
    router = {"num_expert_groups": None, "num_limited_groups": None, **router, "score_func": score}
    moe = moe | {"routed_experts": experts, "router": router}
    return layer | {"feed_forward": None, "moe": moe}

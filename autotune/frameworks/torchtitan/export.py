"""Export a run as one module, which gives a config to whichever torchtitan imports it."""

from dataclasses import replace

from autotune.frameworks.blocks import TRANSFORMER_BLOCKS
from autotune.frameworks.hyperparameters import left_to_the_user
from autotune.frameworks.kernel_package import kernel_installation
from autotune.frameworks.launch import (
    Launch,
    describe_batches,
    slug,
    steps_of,
    tf32_environment,
    torchrun,
)
from autotune.frameworks.source import Code, call, nested
from autotune.frameworks.torchtitan import release_0_3, release_0_4
from autotune.frameworks.torchtitan.families import layer_sizes
from autotune.frameworks.torchtitan.keys import PIPELINE_MICRO_BATCH, recipe_keys
from autotune.frameworks.torchtitan.releases import CURRENT, OLDER, refusals
from autotune.schema.environment import ALLOCATOR_VARIABLE, EXPANDABLE_SEGMENTS
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.recipe import LOW_PRECISIONS, Recipe
from autotune.schema.run import Run
from autotune.workload.blocks.block import Block
from autotune.workload.blocks.deltanet import GatedDeltaNet

MODULE = "tuned_recipe"
FILE = f"{MODULE}.py"
WRITTEN_FIELDS = (
    *("tp", "cp", "pp", "micro_batch", "vpp", "pp_schedule", "ep"),
    *("stage_devices", "stage_layers", "optimizer_state_dtype"),
    *("sequence_parallel", "tp_overlap", "offload", "zero", "shard_group"),
    *("recompute", "fused_loss", "compile", "precision", "scaling", "bf16_last_layers"),
    *("moe_dispatcher", "sharding_backend", "loss_kernel", "cuda_graphs", "attention_kernel"),
)
WRITTEN_BLOCKS: tuple[type[Block], ...] = (*TRANSFORMER_BLOCKS, GatedDeltaNet)
# The limits refuse each of these in a family that does not have it.
VARIED_KEYS = ("layer_pattern", "attention_gate", "v_head_dim", "rope_share", "shared_expert_gate")
FUNCTION_BODIES = {CURRENT: release_0_4.function_body, OLDER: release_0_3.function_body}
DEFAULT_STEPS = 10_000  # torchtitan's own
USUAL_LOGGING, LOGGING_EVERY_STEP = "LOG_EVERY_STEPS = 10\n", "LOG_EVERY_STEPS = 1\n"

TEMPLATE = '''"""A recipe for torchtitan, written by autotune. It suits the installed release."""

import os
import sys

import torchtitan.config
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.config import DebugConfig, TrainingConfig
from torchtitan.models.common import RMSNorm
from torchtitan.trainer import Trainer

# Release 0.4 takes no dotted flags, so these come from the environment.
HF_ASSETS_PATH = os.environ.get("TITAN_ASSETS", "./tests/assets/tokenizer")
DATASET = os.environ.get("TITAN_DATASET", "c4_test")
STEPS = int(os.environ.get("TITAN_STEPS", {steps}))
{logging}
NAME = {name!r}
LAYERS = {layers}
PARALLELISM = {parallelism}
{chunks}TRAINING = {training}


def tuned():
    is_current = hasattr(torchtitan.config, "ConfigLoader")
    config = for_release_0_4() if is_current else for_release_0_3()
    config.metrics.log_freq = LOG_EVERY_STEPS
    return config


def common_sections():
    return {common}


def with_norm_eps(model):
    for _, norm, _, _ in model.traverse(RMSNorm.Config):
        norm.eps = {norm_eps!r}
    return model


def for_release_0_4():
    {current}


def for_release_0_3():
    {older}
'''


def export(run: Run) -> Launch:
    """Return the launch, whose one file is a config module for torchtitan.train."""
    problem, recipe = run.problem, run.recipe
    reasons = refusals(problem, recipe)
    releases = [release for release in FUNCTION_BODIES if release not in reasons]
    if not releases:
        raise BadInput(f"No release runs {recipe.label}. {' '.join(reasons.values())}")
    return Launch(
        command=[
            *torchrun(problem.cluster),
            ["-m", "torchtitan.train", "--module", MODULE, "--config", "tuned"],
        ],
        example="",
        example_variables="TITAN_ASSETS=TOKENIZER_FOLDER TITAN_DATASET=c4 TITAN_STEPS=20",
        files={FILE: _module(problem, recipe, reasons)},
        config=FILE,
        is_imported=True,
        release=f"torchtitan {releases[0]}.0" if reasons else None,
        environment={ALLOCATOR_VARIABLE: EXPANDABLE_SEGMENTS, **tf32_environment(problem.job)},
        changes=_changes(problem, recipe, releases),
    )


def logging_every_step(launch: Launch) -> Launch:
    """Return the launch with a line logged for every step. Release 0.4 has no flag for that."""
    module = launch.files[FILE].replace(USUAL_LOGGING, LOGGING_EVERY_STEP)
    return replace(launch, files={FILE: module})


def _changes(problem: Problem, recipe: Recipe, releases: list[str]) -> list[str]:
    changes = [
        left_to_the_user(problem.job),
        f"{FILE} takes the place of your config, so what it lacks has torchtitan's default.",
        f"If your checkpoint scales RoPE, set that in {FILE}.",
    ]
    if problem.model.experts:
        changes.append(
            "It balances the experts as torchtitan does for this family, with coefficients of "
            "0.001. Set your own."
        )
    if recipe.moe_dispatcher != "alltoall":
        changes.append(f"Install DeepEP for recipe.moe_dispatcher={recipe.moe_dispatcher}.")
    changes += kernel_installation(problem, recipe)
    if CURRENT in releases and recipe.pp > 1:
        changes.append("For a pipeline in release 0.4, install torch 2.15.")
    if CURRENT in releases and recipe.precision in LOW_PRECISIONS:
        changes.append(f"For {recipe.precision} in release 0.4, install a torchao after 0.18.")
    if problem.job.padded:
        changes.append(
            f"Its loader packs sequences. Give it one that yields {describe_batches(problem)}."
        )
    return changes


def _module(problem: Problem, recipe: Recipe, reasons: dict[str, str]) -> str:
    bodies = {release: f"raise SystemExit({reason!r})" for release, reason in reasons.items()}
    for release in FUNCTION_BODIES.keys() - reasons.keys():
        bodies[release] = FUNCTION_BODIES[release](problem, recipe).rstrip()
    loss = call("CrossEntropyLoss.Config", global_vocab_size=problem.model.vocab)
    if recipe.fused_loss:
        loss = call("ChunkedLossWrapper.Config", loss_fn=loss)
    training = call(
        "dict",
        steps=Code("STEPS"),
        mixed_precision_param="float32" if recipe.precision == "fp32" else "bfloat16",
        enable_cpu_offload=recipe.steps_on_host,
        disable_cuda_graphs=not recipe.cuda_graphs,
    )
    return TEMPLATE.format(
        steps=steps_of(problem) or DEFAULT_STEPS,
        logging=USUAL_LOGGING,
        name=slug(problem.model.name),
        layers=call("dict", **layer_sizes(problem.model)),
        parallelism=_parallelism(problem, recipe),
        chunks=f"CHUNKS = {_modules_by_chunk(problem, recipe)}\n" if recipe.pp > 1 else "",
        training=training,
        common=nested(call("dict", hf_assets_path=Code("HF_ASSETS_PATH"), loss=loss)),
        norm_eps=problem.model.norm_eps,
        current=nested(bodies[CURRENT]),
        older=nested(bodies[OLDER]),
    )


def _parallelism(problem: Problem, recipe: Recipe) -> Code:
    """Return the keys of the parallelism that both releases have."""
    values = recipe_keys(problem, recipe)
    values.pop(PIPELINE_MICRO_BATCH, None)
    prefix = "parallelism."
    own = {key.removeprefix(prefix): values[key] for key in values if key.startswith(prefix)}
    return call("dict", **own)


def _modules_by_chunk(problem: Problem, recipe: Recipe) -> Code:
    """Name each chunk's modules, since a count of layers per stage cannot give every split."""
    chunks = problem.chunks(recipe, "blocks")
    names = [[f"layers.{layer}" for layer in chunk] for chunk in chunks]
    names[0].insert(0, "tok_embeddings")
    names[-1] += ["norm", "lm_head"]
    return Code("[\n" + "".join(f"    {chunk!r},\n" for chunk in names) + "]")

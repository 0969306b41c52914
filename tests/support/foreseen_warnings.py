"""A target's checks warn of exactly what its export foretold."""

import re

from autotune.frameworks.megatron import cautions
from autotune.frameworks.targets import target_of
from autotune.schema.recipe import LOW_PRECISIONS

# Megatron prints this for every pipeline without virtual stages. No flag prevents it.
PLAIN_PIPELINE = "non-interleaved schedule does not support overlapping p2p"
MEGATRONS_WORDS = (
    (cautions.FSDP_WITH_TP, "FSDP2? together"),
    (cautions.OVERLAP_WITH_TP, "with overlap_moe_expert_parallel_comm"),
    (cautions.MXFP8_WITH_BF16_WEIGHTS, "mxfp8 without reuse_grad_buf"),
    (cautions.RECOMPUTED_ATTENTION, "core_attn recompute is really needed"),
)


def assert_megatron_warns_as_foretold(problem, recipe, found):
    target = target_of(problem.framework)
    foretold = target.cautions_of(problem, recipe)
    expected = [words for caution, words in MEGATRONS_WORDS if caution in foretold]
    if target.name == "megatron" and recipe.pp > 1 and recipe.vpp == 1:
        expected.append(PLAIN_PIPELINE)
    _assert_warns_of(expected, found["warnings"], recipe)


def assert_torchtitan_0_3_warns_as_foretold(problem, recipe, found):
    is_slow = recipe.precision in LOW_PRECISIONS and not recipe.compile
    warns = is_slow and (recipe.precision != "fp8" or problem.model.experts)
    _assert_warns_of(["(?i)compile.* is required"] if warns else [], found["warnings"], recipe)


def _assert_warns_of(patterns, warned, recipe):
    unforeseen = [text for text in warned if not any(re.search(one, text) for one in patterns)]
    assert not unforeseen, (recipe.label, unforeseen)
    assert all(re.search(one, " ".join(warned)) for one in patterns), (recipe.label, patterns)

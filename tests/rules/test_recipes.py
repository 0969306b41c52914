from dataclasses import replace

import pytest

from autotune.rules.recipes import check_recipe
from autotune.schema.errors import BadInput
from autotune.schema.recipe import Recipe
from support.problems import GPT2, LLAMA, make_problem

NO_BF16_GPU = replace(make_problem(), cluster=replace(make_problem(platform="cuda").cluster, formats=("fp32",)))


@pytest.mark.parametrize(
    ("problem", "recipe", "message"),
    [
        (make_problem(devices=8), {"tp": 8}, r"recipe.tp=8 .*kv_heads=4.* Legal values: 1,2,4\."),
        (make_problem(devices=4, devices_per_node=2), {"tp": 4}, r"2 devices of a node.* Legal values: 1,2\."),
        (make_problem(replace(LLAMA, ffn_hidden=65)), {"tp": 2}, r"ffn_hidden=65.* Legal values: 1\."),
        (make_problem(global_batch=3), {}, r"recipe.tp=1 .*global_batch=3.* Legal values: 2\."),
        (make_problem(devices=3), {}, "No value is legal"),
        (make_problem(), {"micro_batch": 8}, r"dp is 2.* Legal values: 1,2,4\."),
        (make_problem(), {"sequence_parallel": True}, "needs a tp above 1"),
        (make_problem(seq_len=15), {"tp": 2, "sequence_parallel": True}, "divides job.seq_len=15"),
        (make_problem(), {"zero": 4}, r"Legal values: 0,1,2,3\."),
        (NO_BF16_GPU, {"precision": "bf16"}, r"Legal values: fp32\."),
        (make_problem(GPT2, seq_len=20), {}, "19 learned positions"),
        (make_problem(replace(LLAMA, sliding_window=8)), {}, "sliding_window=8"),
    ],
)
def test_a_refusal_gives_the_rule_and_the_legal_values(problem, recipe, message):
    with pytest.raises(BadInput, match=message):
        check_recipe(problem, Recipe(**recipe))

"""The rules of how experts are spread over the ranks, and of how tokens reach them."""

import math
from typing import get_args

from autotune.rules.counts import divisors, micro_batches_of
from autotune.rules.fields.table import RuleTable, is_gpu, switch
from autotune.rules.legal import Legal
from autotune.schema.problem import Problem
from autotune.schema.recipe import Dispatcher, ExpertKernel, expert_tp_size
from autotune.schema.routing import EXPERT_TILE

FEWEST_ROUNDED_TOKENS = 2 * EXPERT_TILE  # SonicMoE, arXiv 2512.14080
NO_EXPERTS = "the model has no experts"

RULES = RuleTable()


@RULES.add
def _ep(problem: Problem, tp: int, pp: int) -> Legal:
    experts, devices = problem.model.experts, problem.cluster.devices // pp
    if not experts:
        return Legal((1,), NO_EXPERTS)
    return Legal(
        tuple(ep for ep in divisors(math.gcd(experts, devices)) if ep % tp == 0 or tp % ep == 0),
        f"ep must divide model.experts={experts} and cluster.devices / pp = {devices}, "
        f"and nest with tp={tp}",
    )


@RULES.add
def _expert_tp(problem: Problem, tp: int, pp: int, ep: int) -> Legal:
    model, devices = problem.model, problem.cluster.devices // (pp * ep)
    if not model.experts:
        return Legal((None,), NO_EXPERTS)
    sizes = divisors(math.gcd(devices, model.expert_ffn_hidden))
    return Legal(
        (None, *sizes),
        f"expert_tp must divide model.expert_ffn_hidden={model.expert_ffn_hidden} "
        f"and cluster.devices / (pp x ep) = {devices}",
        searched=(None, *(size for size in sizes if size in (1, tp))),
        null_means=expert_tp_size(tp, ep, None),
    )


@RULES.add
def _expert_kernel(problem: Problem) -> Legal:
    if not problem.model.experts:
        return Legal(("grouped",), NO_EXPERTS)
    return Legal(get_args(ExpertKernel))


@RULES.add
def _moe_dispatcher(problem: Problem, tp: int, ep: int, expert_tp: int | None) -> Legal:
    if not problem.model.experts:
        return Legal(("alltoall",), NO_EXPERTS)
    rule = "DeepEP and HybridEP need a GPU, and an ep or an expert_tp above 1"
    stays_on_the_rank = ep * expert_tp_size(tp, ep, expert_tp) == 1
    if stays_on_the_rank or not is_gpu(problem):
        return Legal(("alltoall", "allgather"), rule, has_no_effect=stays_on_the_rank)
    # DeepEP does not use the NVLink between a rack's nodes, which the estimate would count on.
    fused = ("hybridep",) if problem.cluster.link_domain else ("deepep", "hybridep")
    return Legal(get_args(Dispatcher), searched=("alltoall", "allgather", *fused))


@RULES.add
def _moe_overlap(
    problem: Problem, tp: int, cp: int, pp: int, micro_batch: int, ep: int, moe_dispatcher: str
) -> Legal:
    has_neighbour = micro_batches_of(problem, tp, cp, pp, micro_batch) > 1
    if ep == 1 or moe_dispatcher == "allgather" or not is_gpu(problem):
        return Legal(
            (False,), "it needs a GPU, an ep above 1, and a moe_dispatcher other than allgather"
        )
    # A step's only micro-batch has no other to run beside.
    return Legal((False, True), has_no_effect=not has_neighbour)


@RULES.add
def _token_rounding(problem: Problem, tp: int, cp: int, micro_batch: int, ep: int) -> Legal:
    model = problem.model
    if not model.experts:
        return Legal((False,), NO_EXPERTS)
    rank_tokens = micro_batch * problem.job.example_len // (cp * min(tp, ep))
    expert_tokens = rank_tokens * model.experts_per_token // model.experts
    return switch(
        expert_tokens >= FEWEST_ROUNDED_TOKENS,
        f"rounding harms learning unless a rank routes {FEWEST_ROUNDED_TOKENS} tokens of a "
        f"micro-batch to the mean expert, and here it routes {expert_tokens}",
    )

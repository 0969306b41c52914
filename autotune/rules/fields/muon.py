"""The rule of where Muon's matrices may be dealt out."""

from autotune.rules.fields.table import RuleTable
from autotune.rules.legal import Legal
from autotune.schema.problem import Problem

RULES = RuleTable()


@RULES.add
def _balanced_muon(
    problem: Problem, tp: int, pp: int, sharding_backend: str | None, optimizer: str
) -> Legal:
    if optimizer != "muon":
        return Legal((False,), "it deals out Muon's matrices, so it needs recipe.optimizer=muon")
    if sharding_backend == "deepspeed":
        rule = "DeepSpeed deals out Muon's matrices by their order, and never by their cost"
        return Legal((False,), rule)
    return Legal((False, True), has_no_effect=problem.cluster.devices == tp * pp)

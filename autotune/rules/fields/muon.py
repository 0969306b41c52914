"""The rule of where Muon's matrices may be dealt out."""

from autotune.rules.fields.table import RuleTable, switch
from autotune.rules.legal import Legal
from autotune.schema.problem import Problem

RULES = RuleTable()


@RULES.add
def _balanced_muon(problem: Problem, optimizer: str) -> Legal:
    return switch(optimizer == "muon", "it deals out the matrices of optimizer=muon")

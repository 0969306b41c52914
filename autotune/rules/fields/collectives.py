"""The rule of where collectives may be quantised."""

from autotune.rules.fields.table import RuleTable
from autotune.rules.legal import Legal
from autotune.schema.problem import Problem

RULES = RuleTable()


@RULES.add
def _collective_dtype(problem: Problem, zero: int) -> Legal:
    if zero != 3:
        return Legal((None,), "ZeRO++ quantises the collectives of zero=3")
    return Legal((None, "int8"))

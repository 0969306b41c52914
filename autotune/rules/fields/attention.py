"""The rule of which attention kernels a device and a model can run."""

from autotune.rules.fields.table import RuleTable

RULES = RuleTable()

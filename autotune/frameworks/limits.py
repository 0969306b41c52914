"""A limit narrows the legal values of one recipe field to those that a framework's release runs."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Protocol

from autotune.rules.legal import Legal
from autotune.schema.offload import offloaded
from autotune.schema.problem import Problem
from autotune.schema.recipe import SIMPLEST, Choice


class FieldLimit(Protocol):
    """This is what every kind of limit has."""

    field: str
    reads: tuple[str, ...]
    """The earlier fields that it depends on."""
    export_only: bool
    """The framework can run the values that it refuses, but the export cannot write them."""

    def narrow(self, legal: Legal, problem: Problem, earlier: Mapping[str, Choice]) -> Legal:
        """Return the part of what is legal that this limit allows."""


class Limit(FieldLimit):
    """This limit is a rule in words, and a test of one value.

    The test's parameters are the problem, the earlier fields that it reads, and last the field
    that it limits, as in `lambda problem, tp, ep: ep >= tp`.
    """

    def __init__(
        self, rule: str, test: Callable[..., object], *, export_only: bool = False
    ) -> None:
        self._rule, self._test, self.export_only = rule, test, export_only
        _, *reads, self.field = inspect.signature(test).parameters
        self.reads = tuple(reads)

    def narrow(self, legal: Legal, problem: Problem, earlier: Mapping[str, Choice]) -> Legal:
        arguments = [earlier[name] for name in self.reads]
        test = partial(self._test, problem, *arguments)
        return legal.where(test, f"in {problem.framework.name}, {self._rule}")


class NotWritten(FieldLimit):
    """This limit keeps a field that an export does not write at its simplest value."""

    def __init__(self, field: str) -> None:
        self.field, self.reads, self.export_only = field, (), True

    def narrow(self, legal: Legal, problem: Problem, earlier: Mapping[str, Choice]) -> Legal:
        rule = f"the export to {problem.framework.target} has no setting for it"
        return legal.narrowed([getattr(SIMPLEST, self.field)], rule)


# Several frameworks share these.
NO_FLASH_1 = Limit(
    "FlashAttention-1 is gone", lambda _, attention_kernel: attention_kernel != "flash1"
)
STREAMING_NEEDS_ZERO_3 = Limit(
    "streaming from the host or the disk needs zero=3",
    lambda _, offload, zero: zero == 3 or not offloaded(offload) & {"parameters", "disk"},
)
